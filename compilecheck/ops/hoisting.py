"""`hoist`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

import torch

from .._torch.own_code import with_own_code
from .._torch.wrapping.traced_values import constant_when_traced, guarded_by
from . import constants

F = TypeVar("F", bound=Callable[..., Any])


class _Hoisted:
    def __init__(self, function: Callable[..., Any], recheck: bool) -> None:
        self.function, self.recheck = function, recheck


class _Result:
    def __init__(self, call: Callable[[], Any]) -> None:
        self._call, self.value = call, call()

    def is_current(self) -> bool:
        try:
            return _same(self._call(), self.value)
        except Exception:  # a guard cannot raise; compiling again will
            return False


class _Shelf:
    """Dynamo guards an attribute of a global, and can call it. It does neither with a constant function's result."""


_SHELF = _Shelf()
_places: dict[str, str] = {}
_numbers = itertools.count()
_stay_current = guarded_by(_Result.is_current, "is still what the hoisted function returns")


@constant_when_traced
def _shelved(token: str) -> str:
    hoisted, args, kwargs = cast(Any, constants.VALUES[token])
    if token not in _places or (hoisted.recheck and not getattr(_SHELF, _places[token]).is_current()):
        place = f"result_{next(_numbers)}"
        setattr(_SHELF, place, _Result(functools.partial(hoisted.function, *args, **kwargs)))
        _places[token] = place
    return _places[token]


def _same(new: Any, old: Any) -> bool:
    if new is old or type(new) is not type(old):
        return new is old
    if isinstance(new, torch.Tensor):
        return (new.dtype, new.device) == (old.dtype, old.device) and bool(torch.equal(new, old))
    if isinstance(new, list | tuple):
        return len(new) == len(old) and all(map(_same, new, old))
    if isinstance(new, dict):
        return _same(list(new.items()), list(old.items()))
    return repr(new) == repr(old) if isinstance(new, float) else bool(new == old)


@overload
def hoist(function: F, /) -> F: ...
@overload
def hoist(*, recheck: bool = False) -> Callable[[F], F]: ...
def hoist(function: Callable[..., Any] | None = None, /, *, recheck: bool = False) -> Any:
    """Under `torch.compile`, run the function while compiling instead of tracing it. Uncompiled, nothing changes.

    It runs once for each set of arguments, which are compared as a `jit_op`'s constants are, and may return anything.
    With `recheck` it also runs before each compiled call, and a different result compiles the caller again.
    """
    if function is None:
        return functools.partial(hoist, recheck=recheck)
    if not callable(function) or isinstance(function, type | staticmethod):
        raise TypeError(f"hoist takes a function, not a {type(function).__name__}; put it below that decorator")
    hoisted = _Hoisted(function, recheck)

    @functools.wraps(function)
    @with_own_code
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        result = getattr(_SHELF, _shelved(constants.token_for((hoisted, args, kwargs))))
        if recheck:
            _stay_current(result)
        return result.value

    vars(call).update(
        {name: getattr(function, name) for name in ("cache_clear", "cache_info") if hasattr(function, name)}
    )
    return call
