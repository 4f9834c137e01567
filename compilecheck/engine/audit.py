"""Sees the audit through. A trial that crashes or hangs is listed as not checked. A bug of ours ends the check."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence

from ..model.audit import AuditEnded, AuditEvent, AuditWanted, Examined, TrialBegun, Varied
from ..model.events import (
    CheckerFailed,
    Died,
    Entered,
    Event,
    InputsChosen,
    Phase,
    Refused,
    TargetRaised,
    Unchecked,
    each,
    last,
)
from ..model.report import BackendResult, Finding, Severity, Status
from ..model.request import AuditPart, CompileOptions, format_size
from .problems import how_it_died

_MOST_PROCESSES = 8
Run = Callable[[AuditPart, float], list[Event]]
"""Runs trials in a new process, for at most so many seconds."""


def patience(seconds_for_the_rest: float) -> float:
    """A kernel may hang on a shape that it never promised to take, which must not cost the whole time limit."""
    return 30 + 10 * seconds_for_the_rest


def with_audit(events: Sequence[Event], options: CompileOptions, run: Run, seconds: float) -> list[Event]:
    entered, died, wanted = last(events, Entered), last(events, Died), last(events, AuditWanted)
    if last(events, CheckerFailed):
        return list(events)
    if entered and entered.phase is Phase.AUDIT and died:
        kept = [event for event in events if not isinstance(event, Died)]
        events = [*kept, Unchecked("results on other values, or which ops it calls", why_stopped(events))]
        wanted = AuditWanted(addresses=False) if died.status is not None else None
    elif died and (died.status or 0) < 0 and last(events, InputsChosen) and not options.quick:
        return [*events, *_trials(run, AuditPart(after_crash=True), seconds)]
    return [*events, *(_trials(run, AuditPart(wanted.addresses), seconds) if wanted else ())]


def resumed(run_from: Callable[[int], list[Event]]) -> Iterator[list[Event]]:
    """The events of one process after another, each of which begins after the trial that ended the one before."""
    first = 0
    for _ in range(_MOST_PROCESSES):
        yield (seen := run_from(first))
        trial, died = last(seen, TrialBegun), last(seen, Died)
        if last(seen, AuditEnded) or not trial or (died and died.out_of_seconds):
            return
        first = trial.number + 1


def _trials(run: Run, part: AuditPart, seconds: float) -> Iterator[Event]:
    deadline = time.monotonic() + seconds

    def run_from(first: int) -> list[Event]:
        return run(dataclasses.replace(part, first=first), max(round(deadline - time.monotonic()), 1))

    for seen in resumed(run_from):
        yield from (event for event in seen if isinstance(event, AuditEvent | Unchecked | CheckerFailed))
        if last(seen, AuditEnded) or last(seen, CheckerFailed):
            return
        trial, reason = last(seen, TrialBegun), why_stopped(seen)
        if not (trial and trial.number):
            yield Unchecked("custom ops", reason)
            return
        yield Unchecked(trial.what, reason)
    yield Unchecked("the rest of the audit", "it ends at its time limit, or after too many crashes")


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


def audited_ops(events: Sequence[Event], findings: Sequence[Finding]) -> dict[str, BackendResult]:
    examined, results = each(events, Examined), {}
    for op in dict.fromkeys(one.op for one in examined):
        varied = {one.variation for one in examined if one.op == op and one.variation.kind is not Varied.NOTHING}
        is_faulty = any(f.severity is Severity.ERROR and f.message.startswith(f"`{op}` ") for f in findings)
        remark = f"audited on the example and {len(varied)} variation{'s' * (len(varied) != 1)} of it"
        results[op] = BackendResult(Status.FAIL if is_faulty else Status.PASS, remark)
    return results
