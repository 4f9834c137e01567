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
    """Stands for a function by identity. Dynamo would look inside the function itself."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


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
    result = _Result(functools.partial(hoisted.function, *args, **kwargs))
    if token not in _places or getattr(_SHELF, _places[token]).value is not result.value:
        _places[token] = f"result_{next(_numbers)}"
        setattr(_SHELF, _places[token], result)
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

    It may return anything. Other arguments, compared as a `jit_op`'s constants are, compile the caller again.
    With `recheck` it also runs before each compiled call, and so does a different result.
    """
    if function is None:
        return functools.partial(hoist, recheck=recheck)
    if not callable(function) or isinstance(function, type | staticmethod):
        raise TypeError(f"hoist takes a function, not a {type(function).__name__}; put it below that decorator")
    hoisted = _Hoisted(function)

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
