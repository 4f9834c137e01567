"""Holds the arguments of one call, and names and spells them."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._torch.custom_ops import implementation
from ..._torch.entry import uncompiled
from ...kernels.randomness import SEED
from ...values.snapshots import Snapshot
from ...values.spelling import spell

MOST_CALLS_EXPLORED = 16


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    change: "Callable[[Call], Call] | None" = None
    """This is applied anew for each run, so that a variation of large inputs takes no memory in between."""
    seed: int = SEED
    state: Snapshot | None = None
    """The target's parameters, attributes and globals are set to this. By default they are as each run finds them."""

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
    """Return the arguments as `-i` would take them, as far as it can."""
    return (*map(spell, call.args), *(f"{name}={spell(value)}" for name, value in call.kwargs.items()))
