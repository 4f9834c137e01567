"""Validates a live callable and its arguments."""

import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from .._torch.version import require_supported
from ..model.errors import UsageError

if TYPE_CHECKING:
    from ..probes.target.calls import Call

Arguments: TypeAlias = Sequence[Any] | Mapping[str, Any] | torch.Tensor


def validated(fn: Callable[..., Any], kwargs: object) -> Callable[..., Any]:
    """Return what to call, and load Dynamo."""
    if not callable(fn):
        raise UsageError(f"fn must be callable, and is of type {type(fn).__name__}.")
    if isinstance(fn, type):
        if not issubclass(fn, torch.autograd.Function):
            raise UsageError(f"fn is the class {fn.__name__}; pass an instance of it.")
        fn = fn.apply  # type: ignore[attr-defined]
    if not isinstance(kwargs, Mapping | None):
        raise UsageError(f"kwargs must be a dict, not a {type(kwargs).__name__}.")
    require_supported()
    # Before our own modules: loading it wakes the pytest plugin, which would find them half imported.
    importlib.import_module("torch._dynamo")
    return fn


def several(names: Iterable[str]) -> Iterable[str]:
    return (names,) if isinstance(names, str) else names


def call_of(arguments: Arguments, kwargs: Mapping[str, Any]) -> "Call":
    """Make a call from arguments in any form that `example_inputs()` may return."""
    from ..probes.target.calls import Call

    if isinstance(arguments, torch.Tensor):  # unpacking it would pass its rows
        return Call((arguments,), dict(kwargs))
    if isinstance(arguments, Mapping):
        return Call((), {**arguments, **kwargs})
    if not isinstance(arguments, list | tuple):
        raise UsageError(f"arguments must come in a tuple, or keywords in a dict, not a {type(arguments).__name__}.")
    return Call(tuple(arguments), dict(kwargs))
