"""The adapted code behind an op, with all of its arguments that are constant."""

import contextlib
import enum
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._torch.adapting import runtime
from .._torch.adapting.templates import Held, Nested, filled, leaves_of
from .._torch.wrapping.real_calls import Modes

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, enum.Enum)


def is_constant(value: object) -> bool:
    return isinstance(value, _CONSTANTS)


@dataclass(frozen=True, eq=False)
class Callee:
    name: str
    function: Any
    """It is a function, or a subclass of `autograd.Function`."""
    template: Nested
    """It describes `(args, kwargs)`."""
    modules: tuple[tuple[Held, Nested], ...]
    wants: tuple[bool, ...]
    """For each tensor, whether it requires a gradient."""
    modes: Modes

    @functools.cached_property
    def identity(self) -> Hashable:
        """It is equal for two callees that can stand in for each other. 1, 1.0 and True are equal, and cannot."""
        objects = tuple(leaf if type(leaf) is Held else id(leaf) for leaf in self._objects)
        return self.function, repr(self.template), objects, self.wants, self.modes

    @property
    def is_alive(self) -> bool:
        return all(leaf.get() is not None for leaf in self._objects if type(leaf) is Held)

    @property
    def objects(self) -> list[object]:
        return [leaf.get() for leaf in self._objects if type(leaf) is Held]

    @functools.cached_property
    def _objects(self) -> list[Any]:
        return [leaf for leaf in leaves_of(self.template) if type(leaf) is Held or callable(leaf)]

    @functools.cached_property
    def records(self) -> bool:
        """Whether autograd records the call."""
        return self.modes.grad and any(self.wants)

    @functools.cached_property
    def _autocast(self) -> list[tuple[str, torch.dtype]]:
        return [(device, dtype) for device, is_enabled, dtype in self.modes.autocast if is_enabled]

    def call(self, tensors: Sequence[torch.Tensor], integers: Sequence[int], function: Callable[..., Any]) -> Any:
        """Call a function with the callee's arguments, and under its autocast. The caller sets the grad mode."""
        args, kwargs = filled(self.template, tensors, integers)
        if not (self._autocast or self.modules):
            return function(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            for device, dtype in self._autocast:
                stack.enter_context(torch.autocast(device, dtype))
            for module, state in self.modules:
                stack.enter_context(runtime.with_tensors(module.get(), filled(state, tensors)))
            return function(*args, **kwargs)

    @property
    def is_autograd_function(self) -> bool:
        return isinstance(self.function, type)

    @property
    def entry(self) -> Callable[..., Any]:
        entry: Callable[..., Any] = self.function.apply if self.is_autograd_function else self.function
        return entry

    def attached(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return new tensors on the same memory, which require gradients where the caller's did.

        Libraries read that flag to decide which gradients to compute, and key their caches on a tensor's identity.
        """
        if not (self.records and torch.is_grad_enabled()):
            return [tensor.data.requires_grad_(wants) for tensor, wants in zip(tensors, self.wants, strict=True)]
        pairs = zip(tensors, self.wants, strict=True)
        return [_Input.apply(ANCHOR, [tensor]) if wants else tensor.data for tensor, wants in pairs]


with torch.inference_mode(False):
    ANCHOR = torch.zeros((), requires_grad=True, device="cpu")


class _Input(torch.autograd.Function):  # type: ignore[misc]
    """Makes a tensor require a gradient without being a leaf, so that autograd lets it be written and frees it."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, box: list[torch.Tensor]) -> torch.Tensor:
        return box[0].data

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:
        return None, None
