"""Controls which code objects Dynamo keeps graphs on, and which it never compiles."""

import contextlib
from collections.abc import Callable
from types import FunctionType
from typing import TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., object])

_CARRIED_OVER = ("__kwdefaults__", "__annotations__", "__dict__", "__doc__", "__module__", "__qualname__")


def with_own_code(function: F) -> F:
    """Return a copy of the function with a code object of its own, and so its own graphs and recompile limit.

    Put it on the inner function of a decorator, which is otherwise one code object for all that it wraps.
    """
    if not isinstance(function, FunctionType):
        raise TypeError(f"with_own_code takes a function made by `def` or `lambda`, not {type(function).__name__}")
    code = function.__code__.replace()
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    for name in _CARRIED_OVER:
        setattr(copy, name, getattr(function, name))
    return cast(F, copy)


def never_a_frame(function: F) -> F:
    """Keep Dynamo from starting a trace at this function or beneath it, unlike a plain skip. It is still inlined."""
    with contextlib.suppress(AttributeError):  # then there is no fast path either
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
