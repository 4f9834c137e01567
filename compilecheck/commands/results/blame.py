"""Tells a failure of the environment from a failure of the target."""

import dataclasses
from collections.abc import Callable, Sequence

from ...environment.facts import Environment
from ...environment.local import examine
from ...model.events import BackendRaised, CheckerFailed, Died, Event, Failure, Printed, Spawned, TargetRaised, last
from ...model.report import Finding
from ...rules.diagnosis import Diagnosis, signs_in

Control = Callable[[str], str | None]
"""Compiles a one-line function for a device in a fresh process, and returns its error."""

_KERNEL_NOT_AT_FAULT = "Your kernel is not at fault; the environment is."


def faults_of_environment(events: Sequence[Event], python: str, control: Control | None = None) -> list[Finding]:
    """Return the environment's faults that caused the target's failure, if any did. Others are left to `env`."""
    raised, printed = last(events, BackendRaised), last(events, Printed)
    output = printed.tail if printed else ""
    if stopped := raised or last(events, TargetRaised) or last(events, CheckerFailed):
        error = _text(stopped.failure, output)
    elif last(events, Died) and not last(events, Spawned):
        error = output
    else:
        return []
    control_error = _fails_alike(raised, control) if raised and control else None
    if not control_error and not signs_in(error, Environment()):
        return []

    diagnosis = Diagnosis(examine(python, with_libraries="undefined symbol" in error or "shared object" in error))
    if control_error:
        diagnosis.blame("a one-line function, compiled in a fresh process,", control_error)
    else:
        diagnosis.explain(
            f"`{raised.backend}`" if raised else "the target" if stopped else "importing the compiler", error
        )
    return [
        dataclasses.replace(
            finding,
            backend=raised.backend if raised else None,
            notes=() if finding.rule == "extension-build" else (_KERNEL_NOT_AT_FAULT,),
            torch_error=error,
        )
        for finding in diagnosis.confirmed
    ]


def _text(failure: Failure, output: str) -> str:
    # Otherwise what the target printed is left out: libraries log errors that they recover from.
    return f"{output}\n{failure.traceback}" if "CalledProcessError" in failure.traceback else failure.traceback


def _fails_alike(raised: BackendRaised, control: Control) -> str | None:
    if raised.backend != "inductor" or not raised.compiling:
        return None
    errors = filter(None, map(control, raised.devices))
    return next((error for error in errors if raised.failure.kind in error), None)
