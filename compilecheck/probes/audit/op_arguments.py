"""Varying an op's own arguments, for writes and aliases that the target's calls happen not to show."""

from collections.abc import Iterator

import torch

from ...model.audit import Variation, Varied
from ...model.events import Event, Unchecked
from ...model.request import format_size
from ...values.copying import map_tensors
from ...values.tensors import readable
from .. import randomness
from . import schema
from .examination import attempt
from .memory import ZEROS
from .specimen import Specimen
from .variations import LARGEST_VARIED

_MOST_FLAGS = 4
_WIDEST_FACTOR = 8


def events(specimen: Specimen) -> Iterator[Event]:
    for other in flipped_flags(specimen):
        if (run := attempt(other, ZEROS)) and not run.overruns:
            yield from schema.undeclared_writes(other, run)
            yield from schema.undeclared_aliases(other, run)
            yield from schema.broken_promises(other, run)
    if sum(tensor.nbytes for tensor in specimen.tensors.values()) <= 4 * LARGEST_VARIED:
        variation = Variation(Varied.OP_ARGUMENT, "larger values of either sign in its arguments")
        other = specimen.with_arguments(map_tensors(stirred, dict(specimen.arguments)), variation)
        if run := attempt(other, ZEROS):
            yield from schema.undeclared_writes(other, run)
    else:
        reason = f"its arguments exceed {format_size(4 * LARGEST_VARIED)}B"
        yield Unchecked(f"what `{specimen.name}` writes for other values", reason)
    if len(_flags(specimen)) > _MOST_FLAGS:
        yield Unchecked(f"further flags of `{specimen.name}`", f"only {_MOST_FLAGS} are flipped")


def _flags(specimen: Specimen) -> list[str]:
    return [name for name, value in specimen.arguments.items() if type(value) is bool]


def flipped_flags(specimen: Specimen) -> Iterator[Specimen]:
    for name in _flags(specimen)[:_MOST_FLAGS]:
        flipped = {**specimen.arguments, name: not specimen.arguments[name]}
        yield specimen.with_arguments(flipped, Variation(Varied.OP_ARGUMENT, f"`{name}={flipped[name]}`"))


def stirred(tensor: torch.Tensor) -> torch.Tensor:
    """A whole number may be an index, so it gains only a fraction."""
    if not tensor.is_floating_point() or readable(tensor) is not tensor:
        return tensor
    generator, values = torch.Generator().manual_seed(randomness.SEED), tensor.float()
    noise = torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor.device)
    moved = torch.where(values == values.round(), values + noise / 4, values * (2 * noise - 1) * _WIDEST_FACTOR)
    return torch.empty_like(tensor).copy_(moved)
