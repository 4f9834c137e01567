"""Defines `hoist`, which runs a function at compile time instead of tracing it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch

from .._torch.own_code import with_own_code
from .._torch.wrapping.traced_values import run_while_tracing
from .hoisted_calls import RESULTS, Hoisted, Result, name_of_result, run_for_export
from .keys.trees import as_tree

F = TypeVar("F", bound=Callable[..., Any])

_name_of_result = run_while_tracing(name_of_result)


def _new_error(result: Result) -> Exception:
    """Make the run's exception again, since Dynamo can raise only one that the traced code has made."""
    error: Exception = result.error_class(*result.error_args)
    for name, value in result.error_attributes:
        setattr(error, name, value)
    return error


@overload
def hoist(function: F, /) -> F: ...
@overload
def hoist(*, recheck: bool = False) -> Callable[[F], F]: ...
def hoist(function: Callable[..., Any] | None = None, /, *, recheck: bool = False) -> Any:
    """Under `torch.compile`, run the function while compiling instead of tracing it. Uncompiled, nothing changes.

    It may return anything, and runs again when an argument, or what it reads from one, is different.
    With `recheck` it runs before each compiled call.
    """
    if function is None:
        return functools.partial(hoist, recheck=recheck)
    if not callable(function) or isinstance(function, type | staticmethod):
        raise TypeError(f"hoist takes a function, not a {type(function).__name__}; put it below that decorator")

    @with_own_code
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return run_for_export(hoisted, args, kwargs) if torch.compiler.is_exporting() else function(*args, **kwargs)
        positional = tuple([as_tree(value, True) for value in args])
        keywords = tuple([(name, as_tree(value, True)) for name, value in kwargs.items()])
        result = getattr(RESULTS, _name_of_result((hoisted, positional, keywords)))()
        if result.error_class is not None:
            raise _new_error(result)
        return result.value

    hoisted = Hoisted(function, call.__code__, recheck=recheck)
    functools.update_wrapper(call, function)
    vars(call).update(
        {name: getattr(function, name) for name in ("cache_clear", "cache_info") if hasattr(function, name)}
    )
    return call
