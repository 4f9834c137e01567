"""Refuses a builder that depends on the values of a tensor, since its kernel is used for other values too."""

import functools
import weakref
from collections.abc import Callable, Collection
from types import FunctionType, MethodType
from typing import Any

import torch

from . import tensors
from .keys.state import State

_REVEAL_VALUES = frozenset({
    "__array__", "__bool__", "__complex__", "__contains__", "__float__", "__index__", "__int__", "allclose", "argwhere",
    "bincount", "equal", "is_nonzero", "item", "masked_select", "nonzero", "numpy", "tolist", "unique",
    "unique_consecutive",
})  # fmt: skip
"""Each of these gives a Python value, or a tensor whose size depends on the values."""


def checked(build: Callable[..., Any], op: str, names: Collection[str]) -> Callable[..., Any]:
    """Return the builder with checks on its tensor parameters of these names."""

    def call(**arguments: Any) -> Any:
        given = {id(tensor): name for name in names for tensor in tensors.leaves(arguments[name])}
        with _Derived(given) as derived:
            kernel = build(**arguments)
        held = State().add(kernel).tensors if _is_made_by(build, kernel) else []
        if name := derived.read or next(filter(None, map(derived.origin, held)), None):
            raise RuntimeError(
                f"{op}: the builder {'reads the values of' if derived.read else 'keeps'} `{name}`, and its kernel "
                "would also be launched on other tensors. Pass what it needs as a number or a constant. If the kernel "
                "suits any values, say so with `specialize`."
            )
        return kernel

    return call


def _is_made_by(build: Callable[..., Any], kernel: object) -> bool:
    """Return whether the builder's own code made the kernel. A compiler's never launches on its sample arguments."""
    packages = {str(getattr(found, "__module__", None)).partition(".")[0] for found in (build, type(kernel))}
    return isinstance(kernel, FunctionType | MethodType | functools.partial) or len(packages) == 1


class _Derived(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Follows the tensors that are computed from the builder's, and notes if a Python number is taken from one."""

    def __init__(self, given: dict[int, str]) -> None:
        super().__init__()
        self._given = given
        self._derived: dict[int, tuple[weakref.ref[Any], str]] = {}
        self.read: str | None = None

    def origin(self, value: object) -> str | None:
        reference, name = self._derived.get(id(value), (None, None))
        return name if reference and reference() is value else self._given.get(id(value))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name = getattr(function, "__name__", "")
        origin = next(filter(None, map(self.origin, tensors.leaves((args, *(kwargs or {}).values())))), None)
        if origin and name in _REVEAL_VALUES:
            self.read = origin
        elif origin and not (name.endswith("_like") or name.startswith("new_")):  # these take only the metadata
            for tensor in tensors.leaves(result):
                if isinstance(tensor, torch.Tensor):
                    self._derived[id(tensor)] = weakref.ref(tensor), origin
        return result
