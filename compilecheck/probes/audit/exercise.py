"""Running the target uncompiled, forward and backward, for the sake of the calls that it makes."""

import contextlib
from collections.abc import Callable
from typing import Any

from ..._torch import isolation
from ..calls import Call
from ..gradients import backward
from ..subject import Subject, invoke


class OwnError(BaseException):
    """Carries a fault of the audit's out through the target, which might swallow or be blamed for an `Exception`."""


def exercise(
    subject: Subject,
    call: Call,
    watcher: contextlib.AbstractContextManager[object] | None = None,
    finish: Callable[[Any], object] = backward,
) -> BaseException | None:
    """Returns what the forward pass raised. `finish` gets its output."""
    with subject.fresh(call) as twin, isolation.uncompiled(), contextlib.ExitStack() as stack:
        if watcher is not None:
            stack.enter_context(isolation.on_compiled_branches())
            stack.enter_context(watcher)
        try:
            output = invoke(subject.target, twin)
        except (Exception, SystemExit) as error:
            return error.with_traceback(None)  # which would keep the run's tensors alive
        with contextlib.suppress(Exception):  # the reference run has reported it
            finish(output)
    return None


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200].removesuffix(": ")
