"""Defines `like`, which describes an op's output in one line."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

Allocator = Callable[..., Any]
"""Takes any of an op's arguments, by name."""


def like(
    name: str, *, shape: Allocator | Sequence[int] | None = None, dtype: Any = None, contiguous: bool = False
) -> "Like":
    """Describe a new tensor on the device of the argument `name`, and like it in whatever is not given here.

    `shape` is a list of sizes, or a function that takes arguments of the op by name and returns one. `dtype` is a
    dtype or the name of another argument. The strides are those of `torch.empty_like`, unless there is a `shape` or
    `contiguous` is set.
    """
    if not isinstance(name, str):
        raise TypeError(f'like() takes the name of an argument, as in like("x"), not a {type(name).__name__}')
    return Like(name, shape, dtype, contiguous)


class Like:
    def __init__(self, name: str, shape: Allocator | Sequence[int] | None, dtype: Any, contiguous: bool) -> None:
        self.name, self.shape, self.dtype, self.contiguous = name, shape, dtype, contiguous

    def __repr__(self) -> str:
        return f"like({self.name!r})"

    def allocator(self, op: str, available: Collection[str]) -> tuple[Allocator, tuple[str, ...]]:
        named_dtype = (self.dtype,) if isinstance(self.dtype, str) else ()
        for_shape = wanted_by(self.shape, op, available) if callable(self.shape) else ()
        names = (self.name, *named_dtype, *for_shape)
        require_known(names, repr(self), op, available)
        options = {"memory_format": torch.contiguous_format} if self.contiguous else {}
        if self.shape is None and self.dtype is None:
            return functools.partial(torch.empty_like, **options) if options else torch.empty_like, names

        def allocate(model: Any, *others: Any) -> Any:
            dtype = others[0] if named_dtype else self.dtype
            dtype = getattr(dtype, "dtype", dtype)
            if self.shape is None:
                return torch.empty_like(model, dtype=dtype, **options)
            given = dict(zip(for_shape, others[len(named_dtype) :], strict=True))
            return model.new_empty(self.shape(**given) if callable(self.shape) else self.shape, dtype=dtype)

        return allocate, names


def allocator(described: Like | Allocator, op: str, available: Collection[str]) -> tuple[Allocator, tuple[str, ...]]:
    """Return a function that makes the output, and the names of the arguments to pass it, in order."""
    if isinstance(described, Like):
        return described.allocator(op, available)
    if not callable(described):
        raise TypeError(f"{op}: describe an output with like(...) or a function, not with {described!r}")
    names = wanted_by(described, op, available)
    return (lambda *values: described(**dict(zip(names, values, strict=True)))), names


def is_shorthand(fake: object) -> bool:
    return isinstance(fake, Like | tuple | list)


def expand(shorthand: Like | Sequence[Like | Allocator], op: str, available: Collection[str]) -> Allocator:
    """Return a function from all of the op's arguments, by name, to its outputs."""
    each = [allocator(spec, op, available) for spec in ([shorthand] if isinstance(shorthand, Like) else shorthand)]

    def outputs(**arguments: Any) -> Any:
        made = tuple(allocate(*(arguments[name] for name in names)) for allocate, names in each)
        return list(made) if isinstance(shorthand, list) else made[0] if len(made) == 1 else made

    return outputs


def names_in(shorthand: Like | Sequence[Like | Allocator], op: str, available: Collection[str]) -> set[str]:
    """Return the arguments that the outputs are made from."""
    outputs = [shorthand] if isinstance(shorthand, Like) else shorthand
    return {name for output in outputs for name in allocator(output, op, available)[1]}


def wanted_by(function: Callable[..., Any], op: str, available: Collection[str]) -> tuple[str, ...]:
    """Return which of the available names a function takes. One with `**kwargs` takes them all."""
    label = f"`{getattr(function, '__name__', function)}`"
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        raise TypeError(f"{op}: {label} has no signature; call it from a `def` or `lambda`") from None
    bound = function.keywords if isinstance(function, functools.partial) else {}
    available = [name for name in available if name not in bound]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return tuple(available)
    for parameter in parameters:
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            raise TypeError(f"{op}: {label} gets its arguments by name, so it cannot have `{parameter}`")
    names = tuple(param.name for param in parameters if param.default is param.empty or param.name in available)
    require_known(names, label, op, available)
    return names


def require_known(names: Collection[str], user: str, op: str, available: Collection[str]) -> None:
    for name in names:
        if name not in available:
            raise ValueError(f"{op}: {user} names `{name}`, which is none of: {', '.join(available)}")
