"""Choosing, as the target runs, which calls of its ops to experiment on."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch

from ..._torch import dispatch
from ..._torch.dispatch import Arguments, Overload
from ...model.audit import Variation
from ...values.tensors import is_plain
from ...values.walk import leaves
from ..describe import Describer
from . import memory
from .dossier import Dossiers
from .exercise import OwnError
from .memory import ONES, ZEROS, Allocations, Communicates
from .specimen import Specimen

MOST_SIGNATURES = 16
"""For each op, on the example inputs."""
MOST_PER_TRIAL = 4
"""For each op in any other trial; also how many sets of numbers are tried with one set of tensors."""


class Signatures:
    """The distinct calls of each op, up to a cap."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._seen: dict[str, dict[object, set[object]]] = defaultdict(dict)
        self.capped: dict[str, None] = {}

    def admits(self, name: str, arguments: Arguments) -> bool:
        values = [value for _, value in leaves(dict(arguments), "")]
        numbers = tuple(repr(value) for value in values if type(value) in (int, float))
        seen = self._seen[name]
        alike = seen.get(kinds := tuple(map(_kind, values)), set())
        if numbers in alike:
            return False
        if len(alike) >= MOST_PER_TRIAL or sum(map(len, seen.values())) >= self._most:
            self.capped[name] = None
            return False
        seen[kinds] = alike | {numbers}
        return True


def _kind(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return (value.dtype, value.device, value.shape, value.stride()) if is_plain(value) else type(value)
    return value if isinstance(value, bool | str | torch.dtype) else type(value)


class Watcher(Allocations):
    """Hands new calls to `experiment`, with how many of that op came before, and then lets each go ahead."""

    def __init__(
        self,
        variation: Variation,
        signatures: Signatures,
        dossiers: Dossiers,
        describer: Describer,
        experiment: Callable[[Specimen, int], None],
    ) -> None:
        super().__init__(ONES)
        self._variation, self._signatures, self._dossiers = variation, signatures, dossiers
        self._describer, self._experiment = describer, experiment
        self._counts: Counter[str] = Counter()

    def on_custom_op(self, op: Overload, arguments: Arguments) -> Any:
        specimen = Specimen(op, arguments, self._variation, self._describer)
        name, dossier = specimen.name, self._dossiers[specimen.name]
        self._counts[name] += 1
        if not all(map(is_plain, specimen.tensors.values())):
            dossier.skipped = "it takes a sparse, nested, quantized, meta or subclassed tensor"
        elif not dossier.skipped and self._signatures.admits(name, arguments):
            try:
                self._experiment(specimen, self._counts[name] - 1)
            except Communicates:
                dossier.skipped = "it communicates with other ranks"
            except Exception as error:
                raise OwnError from error
        if dossier.overruns and not dossier.skipped and not dispatch.declares_aliases(op):
            return _call_between_bands(specimen)
        # What it leaves unwritten is then the same in every run.
        return Allocations(ZEROS).inside(op, arguments)


def _call_between_bands(specimen: Specimen) -> Any:
    run = specimen.run(ZEROS)
    for label, written in run.arguments.items():
        memory.copy_into(specimen.tensors[label], written)
    return run.result
