"""The arguments of one call, and how they are named and spelled."""

import inspect
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .._torch.custom_ops import implementation
from .._torch.entry import uncompiled
from ..model.specs import TensorSpec
from ..values.snapshots import Snapshot
from .randomness import SEED


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    change: "Callable[[Call], Call] | None" = None
    """Applied for each run anew, so that a variation of large inputs takes no memory in between."""
    seed: int = SEED
    state: Snapshot | None = None
    """What the target is to find in its parameters, attributes and globals. By default, what each run finds."""

    @property
    def values(self) -> tuple[Any, ...]:
        return (*self.args, *self.kwargs.values())

    def made(self) -> "Call":
        return self.change(Call(self.args, self.kwargs)) if self.change else self


def signature_of(target: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature | None:
    target, _ = uncompiled(target)
    function = target.forward if isinstance(target, torch.nn.Module) else implementation(target) or target
    try:
        return inspect.signature(function, follow_wrapped=follow_wrapped)
    except (TypeError, ValueError):
        return None


def spelled(call: Call) -> tuple[str, ...]:
    """The arguments as `-i` would take them, as far as it can."""
    return (*map(spell, call.args), *(f"{name}={spell(value)}" for name, value in call.kwargs.items()))


def spell(value: object) -> str:
    if isinstance(value, torch.Tensor) and not value.is_nested:
        return spell_tensor(value.dtype, value.shape, value.device, value.requires_grad)
    if isinstance(value, int | float | str | bytes | torch.dtype | None):
        return reprlib.repr(value)
    if type(value) in (list, tuple):
        assert isinstance(value, list | tuple)
        return f"[{', '.join(map(spell, value[:4]))}{', ...' if len(value) > 4 else ''}]"
    return f"<{type(value).__name__}>"


def spell_tensor(dtype: torch.dtype, shape: Iterable[int], device: object = "cpu", requires_grad: bool = False) -> str:
    place = None if str(device) == "cpu" else str(device)
    return str(TensorSpec(str(dtype).removeprefix("torch."), tuple(shape), place, requires_grad))
