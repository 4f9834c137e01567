"""Runs the audit that a trace asks for. A trial that crashes or hangs is listed as not checked."""

import functools
from collections.abc import Callable, Iterator, Sequence

from ..model.audit import AuditEvent, AuditWanted
from ..model.events import (
    AuditBegun,
    CheckerFailed,
    Died,
    Differed,
    Entered,
    Event,
    InputsChosen,
    Phase,
    Printed,
    Unchecked,
    each,
    last,
)
from ..model.request import AuditTask, CompileOptions
from ..runner.trials import run_trials
from .results.problems import why_stopped

Start = Callable[[AuditTask, int, float], list[Event]]
"""Runs the audit's trials from a number on, in a new process, for at most so many seconds."""


def with_audit(events: Sequence[Event], options: CompileOptions, start: Start, seconds: float) -> list[Event]:
    entered, died, wanted = last(events, Entered), last(events, Died), last(events, AuditWanted)
    if last(events, CheckerFailed):
        return list(events)
    if entered and entered.phase is Phase.AUDIT and died:
        kept = [event for event in events if not isinstance(event, Died)]
        events = [*kept, Unchecked("results on other values, or which kernels it calls", why_stopped(events))]
        wanted = AuditWanted(AuditTask(ops_only=options.ops_only)) if died.status is not None else None
    elif died and (died.status or 0) < 0 and last(events, InputsChosen) and not options.quick:
        return [*events, *_audit(start, AuditTask(after_crash=True), seconds)]
    return [*events, *_audit(start, wanted.task, seconds)] if wanted else list(events)


def split_at_audit(events: list[Event]) -> tuple[list[Event], list[Event]]:
    """Return a job's events of the trace, and those of the audit that it went on to.

    After a crash the second list is empty. The trace may have corrupted the memory, so a new process starts again.
    """
    if AuditBegun() not in events:
        return events, []
    at, died = events.index(AuditBegun()), last(events, Died)
    return [*events[:at], *each(events, Printed)], [] if died and died.status is not None else events[at:]


def _audit(start: Start, task: AuditTask, seconds: float) -> Iterator[Event]:
    trials = run_trials(functools.partial(start, task), seconds)
    yield from (
        event for event in trials.events if isinstance(event, AuditEvent | Differed | Unchecked | CheckerFailed)
    )
    for trial, events in trials.stopped:
        yield Unchecked(trial.what if trial else "kernels", why_stopped(events))
    if trials.is_cut_short:
        yield Unchecked("the rest of the audit", "it ends at its time limit, or after too many crashes")
