"""Says why a target could not be checked."""

import shlex
import signal
from collections.abc import Sequence

from ...model.code import Frame
from ...model.events import (
    CheckerFailed,
    Died,
    Entered,
    Event,
    Failure,
    InputsChosen,
    Phase,
    Printed,
    Refused,
    Started,
    TargetRaised,
    last,
)
from ...model.report import Outcome, Problem
from ...model.request import format_size
from ...rules.paths import call_path, location_in

_UNCOMPILED = (Phase.BREAK_SEARCH, Phase.REFERENCE)
_OUTPUT_LINES = 12


def find_problem(events: Sequence[Event]) -> tuple[Outcome, Problem] | None:
    if refused := last(events, Refused):
        return Outcome.TARGET_ERROR, Problem(refused.message)
    if failed := last(events, CheckerFailed):
        return Outcome.INTERNAL_ERROR, internal_error(_doing(events), failed.failure)
    if raised := last(events, TargetRaised):
        return Outcome.TARGET_ERROR, _for_exception(raised, events)
    died = last(events, Died)
    return _for_death(died, events) if died and not crashed_only_compiled(events) else None


def internal_error(doing: str, failure: Failure) -> Problem:
    message = f"compilecheck itself failed while {doing}: {failure.kind}: {failure.message}"
    remedy = "This is no verdict on the target. Please report it, with the output of `-v`."
    return Problem(message, remedy, traceback=failure.traceback)


def crashed_only_compiled(events: Sequence[Event]) -> bool:
    return _crashed_in(events, Phase.COMPILED)


def crashed_before_reference(events: Sequence[Event]) -> bool:
    """Return whether the crash came before the uncompiled run, which leaves open whether the target crashes alone."""
    return _crashed_in(events, Phase.COLD_TRACE) or (
        _crashed_in(events, Phase.BREAK_SEARCH) and Entered(Phase.REFERENCE) not in events
    )


def how_it_died(died: Died) -> str:
    if died.status is None or died.status >= 0:
        return f"exited with status {died.status}"
    try:
        return f"was killed by {signal.Signals(-died.status).name}"
    except ValueError:
        return f"was killed by signal {-died.status}"


def why_stopped(events: Sequence[Event]) -> str:
    if raised := last(events, TargetRaised):
        return f"loading the target a second time raised {raised.failure.kind}: {raised.failure.message}"
    if refused := last(events, Refused):
        return refused.message
    if not (died := last(events, Died)):
        return "the GPU reported a fault"
    if died.out_of_seconds:
        return f"it was stopped after {died.out_of_seconds:g} s"
    if died.out_of_memory:
        return f"it was stopped at the memory limit of {format_size(died.out_of_memory)}"
    return f"the process {how_it_died(died)}"


def _crashed_in(events: Sequence[Event], phase: Phase) -> bool:
    died = last(events, Died)
    return died is not None and died.status is not None and _phase(events) is phase


def _phase(events: Sequence[Event]) -> Phase:
    entered = last(events, Entered)
    return entered.phase if entered else Phase.START


def _doing(events: Sequence[Event]) -> str:
    entered = last(events, Entered)
    if entered and entered.backend:
        return f"{entered.phase.value} under `{entered.backend}`"
    return (Phase.REFERENCE if _phase(events) in _UNCOMPILED else _phase(events)).value


def _for_exception(raised: TargetRaised, events: Sequence[Event]) -> Problem:
    failure, started = raised.failure, last(events, Started)
    what = f"{failure.kind}: {failure.message.strip()}".removesuffix(": ")
    message, remedy = f"{_doing(events)} raised {what}", None
    if raised.wanted_gpu:
        remedy = "The target needs a GPU, and torch sees none here."
    elif failure.kind == "SystemExit":
        message = f"the target called sys.exit({failure.message}) while {_doing(events).removesuffix(' the target')}"
        if _phase(events) is Phase.IMPORT:
            remedy = 'Put script code under `if __name__ == "__main__":`. The target is imported with no arguments.'
    elif failure.kind == "EOFError":
        remedy = "Targets are run with no standard input."
    elif failure.kind == "ModuleNotFoundError" and started:
        remedy = f"Install it for {started.environment['executable']}, or choose another interpreter with --python."
    elif _phase(events) in _UNCOMPILED:
        remedy = "torch.compile is not involved. Fix the target or its inputs first."
        if guess := _failed_guess(events):
            message, remedy = f"the guessed inputs do not suit the target: {what}", guess
    return _problem(message, remedy, failure.stack, events, failure.traceback)


def _for_death(died: Died, events: Sequence[Event]) -> tuple[Outcome, Problem]:
    doing, remedy = _doing(events), None
    if died.out_of_seconds:
        outcome, message = Outcome.TIMEOUT, f"stopped after {died.out_of_seconds:g} s, while {doing}"
        remedy = "If it is only slow, allow more with --timeout SECONDS."
    elif died.out_of_memory:
        outcome = Outcome.MEMORY
        message = f"stopped at the memory limit of {format_size(died.out_of_memory)}, while {doing}"
        remedy = "If it needs that much, allow more with --max-memory."
    elif _phase(events) is Phase.START:
        outcome, message = Outcome.TARGET_ERROR, f"the interpreter {how_it_died(died)} before it had loaded torch"
        remedy = "It needs Python 3.10 and torch 2.7, or newer. --python chooses another."
    else:
        outcome, message = Outcome.CRASH, f"the process {how_it_died(died)} while {doing}"
        if died.status == -getattr(signal, "SIGKILL", 9):
            remedy = "That often means that the system ran out of memory."
        elif _phase(events) in _UNCOMPILED:
            remedy = "torch.compile is not involved."
    if guess := _phase(events) in _UNCOMPILED and _failed_guess(events):
        message, remedy = f"{message}, on guessed inputs", guess
    return outcome, _problem(message, remedy, died.stack, events)


def _failed_guess(events: Sequence[Event]) -> str | None:
    inputs = last(events, InputsChosen)
    if not (inputs and inputs.guessed and inputs.arguments):
        return None
    line = " ".join(f"-i {shlex.quote(argument)}" for argument in inputs.arguments)
    return f"Give real ones by adjusting `{line}`, or define example_inputs() beside the target."


def _problem(
    message: str, remedy: str | None, stack: Sequence[Frame], events: Sequence[Event], traceback: str | None = None
) -> Problem:
    return Problem(message, remedy, location_in(stack), call_path(stack), _output(events), traceback)


def _output(events: Sequence[Event]) -> str | None:
    printed = last(events, Printed)
    if not printed or not printed.tail.strip():
        return None
    lines = printed.tail.rstrip().split("\n")
    is_cut = printed.cut or len(lines) > _OUTPUT_LINES
    heading = [f"(the end of {printed.total_bytes:,} bytes)"] if is_cut else []
    return "\n".join(heading + lines[-_OUTPUT_LINES:])
