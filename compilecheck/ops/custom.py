"""Defines `custom_op`, a faster `torch.library.custom_op`."""

import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

from .._torch.wrapping.definition import Definition, DeviceTypes, overloads_of
from .._torch.wrapping.schemas import REQUIRED, name_of_op
from . import like, pickling
from .keys.code_state import CodeState, digest

Function = Callable[..., Any]

_log = logging.getLogger(__name__)


class Op(Definition):
    """Has all the methods of an op from `torch.library.custom_op`. It is faster to call, and pickles by name."""

    _homes: tuple[str, ...] = ()
    """Importing one of these modules may define the op."""

    def register_fake(self, fn: Any, /) -> Any:
        """Register a fake, as torch does. It may also be a `like(...)`, or a tuple of them for several outputs."""
        if like.is_shorthand(fn):
            outputs, named = like.expand(fn, self._qualname, self._names()), self._namer()
            super().register_fake(lambda *args, **kwargs: outputs(**named(args, kwargs)))
        else:
            super().register_fake(fn)
        return fn

    def _names(self) -> list[str]:
        return [argument.name for argument in self._arguments.arguments]

    def _namer(self) -> Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]]:
        names = self._names()
        defaults = {arg.name: arg.default for arg in self._arguments.arguments if arg.default is not REQUIRED}
        return lambda args, kwargs: {**defaults, **dict(zip(names, args, strict=False)), **kwargs}

    def _digest(self, strings: Sequence[str]) -> str | None:
        try:
            state = self._state_of_call(CodeState(_parts_of_op).add(self), strings)
            return digest(state) if state else None
        except Exception:  # reading the program's objects may raise anything, and must not fail its compile
            _log.debug("The graph that calls %s is not cached.", self._qualname, exc_info=True)
            return None

    def _state_of_call(self, state: CodeState, strings: Sequence[str]) -> CodeState | None:
        """Add what a graph takes from a call's arguments. `None` means that it must not be cached."""
        return state

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.find_op, (self._qualname, self._homes)

    def __copy__(self) -> "Op":
        return self

    def __deepcopy__(self, memo: object) -> "Op":
        return self


def _parts_of_op(value: object) -> Iterable[object] | None:
    """Return the parts of an op for a cache key. A backward may call other ops, whose fakes shape the graph too."""
    if isinstance(value, Op):
        return value._recipe()
    return (name, *overloads_of(name)) if (name := name_of_op(value)) else None


def homes_of(function: Function, caller: str | None) -> tuple[str, ...]:
    modules = getattr(function, "__module__", None), caller
    return tuple(dict.fromkeys(module for module in modules if isinstance(module, str)))


@overload
def custom_op(
    name: str,
    fn: None = None,
    /,
    *,
    mutates_args: str | Iterable[str],
    device_types: DeviceTypes = None,
    schema: str | None = None,
    **options: Any,
) -> Callable[[Function], Op]: ...
@overload
def custom_op(
    name: str,
    fn: Function,
    /,
    *,
    mutates_args: str | Iterable[str],
    device_types: DeviceTypes = None,
    schema: str | None = None,
    **options: Any,
) -> Op: ...
def custom_op(
    name: str,
    fn: Function | None = None,
    /,
    *,
    mutates_args: str | Iterable[str],
    device_types: DeviceTypes = None,
    schema: str | None = None,
    **options: Any,
) -> Op | Callable[[Function], Op]:
    """Define an op as `torch.library.custom_op` does. A call costs little more than calling `fn` itself.

    A call with plain tensors goes straight to the kernel; any other takes torch's dispatcher. `options` are the further
    arguments of the installed torch's `custom_op`, such as `tags`.
    """
    caller = sys._getframe(1).f_globals.get("__name__")
    if "tags" in options and options["tags"] is None:  # the default, which torch 2.7 does not know
        del options["tags"]

    def define(function: Function) -> Op:
        op = Op.create(name, function, device_types, mutates_args=mutates_args, schema=schema, **options)
        op._homes, op.__doc__ = homes_of(function, caller), function.__doc__
        op._set_source(sys._getframe(1 if fn is None else 2))
        return op

    return define if fn is None else define(fn)
