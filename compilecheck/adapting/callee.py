"""The adapted code behind an op, with all of its arguments that are constant."""

import contextlib
import enum
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._torch.adapting import runtime
from .._torch.adapting.templates import Filler, Held, Nested, filler, leaves_of
from .._torch.autograd import leaves_of_graph
from .._torch.wrapping.real_calls import Modes
from ..model.errors import CannotAdapt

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
    inputs: tuple[bool, ...]
    """For each tensor, whether it is one of the program's own, and not one that the graph computes."""
    modes: Modes

    @functools.cached_property
    def identity(self) -> Hashable:
        """It is equal for two callees that can stand in for each other. 1, 1.0 and True are equal, and cannot."""
        objects = tuple(leaf if type(leaf) is Held else id(leaf) for leaf in self._objects)
        return self.function, repr(self.template), objects, self.wants, self.inputs, self.modes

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

    @functools.cached_property
    def _fill(self) -> Filler:
        return filler(self.template)

    def call(self, tensors: Sequence[torch.Tensor], integers: Sequence[int], function: Callable[..., Any]) -> Any:
        """Call a function with the callee's arguments, and under its autocast. The caller sets the grad mode."""
        args, kwargs = self._fill(tensors, integers)
        if not (self._autocast or self.modules):
            return function(*args, **kwargs)
        states = [(module.get(), filler(state)(tensors, ())) for module, state in self.modules]
        before = [dict(state) for _, state in states]
        with contextlib.ExitStack() as stack:
            for device, dtype in self._autocast:
                stack.enter_context(torch.autocast(device, dtype))
            for module, state in states:
                stack.enter_context(runtime.with_tensors(module, state))
            result = function(*args, **kwargs)
        for (_, state), given in zip(states, before, strict=True):
            if name := next((name for name in given if state[name] is not given[name]), None):
                raise CannotAdapt(self.name, f"it assigns `{name}`, which compiled code would not see. Use `copy_`")
        return result

    @property
    def is_autograd_function(self) -> bool:
        return isinstance(self.function, type)

    @functools.cached_property
    def entry(self) -> Callable[..., Any]:
        entry: Callable[..., Any] = self.function.apply if self.is_autograd_function else self.function
        return entry

    def attached(self, own: Sequence[torch.Tensor], given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return tensors on the memory of `own` that require gradients where the caller's did.

        Libraries read that flag, a weight's attributes and its identity. So the program's own tensors stay themselves.
        """
        records, attached = self.records and torch.is_grad_enabled(), list[torch.Tensor]()
        for tensor, original, wants, is_input in zip(own, given, self.wants, self.inputs, strict=True):
            is_itself = is_input and tensor is original and tensor.requires_grad == wants and tensor.is_leaf
            # Weights may have been tied since the compile, and each argument has to get only its own gradient.
            if not is_itself or (records and any(tensor is earlier for earlier in attached)):
                tensor = _Input.apply(ANCHOR, [tensor]) if wants and records else tensor.data.requires_grad_(wants)
                tensor = runtime.marked_like(original, tensor) if is_input else tensor
            attached.append(tensor)
        return attached

    def require_no_other_leaves(self, results: Sequence[torch.Tensor], arguments: Sequence[torch.Tensor]) -> None:
        leaves = leaves_of_graph([tensor for tensor in results if tensor.grad_fn])
        if set(map(id, leaves)) - {id(ANCHOR), *map(id, arguments)}:
            raise CannotAdapt(self.name, "it uses a tensor that requires a gradient, and is no argument")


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
