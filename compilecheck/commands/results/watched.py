"""Turns the events of a program's own compiles into findings."""

import dataclasses
from collections.abc import Iterable, Sequence

from ...model.breaks import ErrorKind, Function
from ...model.events import BreakSeen, BreaksSearched, CheckerFailed, Event, SwitchedOff, Unwatched, Visits, each, last
from ...model.report import Finding, NotChecked, Problem, Scope, Severity
from ...rules import breaks
from ...rules.breaks import training
from ...rules.breaks.site import Site
from ...rules.compiling import recompile, shared_wrapper

COMPILED_NOTHING = NotChecked("breaks and recompiles", "it compiled nothing with torch.compile", Scope.EVERYTHING)


def findings_in(events: Sequence[Event], most_recompiles: int | None = None) -> list[Finding]:
    """Return the findings in the events of one process."""
    kept: list[Event] = [
        event for event in events if not isinstance(event, BreaksSearched) and not _is_no_finding(event)
    ]
    kept.append(_merged_surveys(each(events, BreaksSearched)))
    return merged([*breaks.findings(kept), *shared_wrapper.findings(kept), *recompile.watched(kept, most_recompiles)])


def gaps_in(events: Sequence[Event], advice_on_children: str) -> list[NotChecked]:
    """Return what may have compiled, or was meant to, without being watched."""
    switches = dict.fromkeys(event.switch for event in each(events, SwitchedOff))
    commands = dict.fromkeys(event.command for event in each(events, Unwatched))
    return [
        *(
            NotChecked("calls that ran uncompiled", f"{switch.value} turns Dynamo off", Scope.EVERYTHING)
            for switch in switches
        ),
        *(
            NotChecked(
                "a child process", f"`{name}` loaded torch, but was not watched. {advice_on_children}", Scope.EVERYTHING
            )
            for name in commands
        ),
    ]


def own_failure(events: Sequence[Event]) -> Problem | None:
    failed = last(events, CheckerFailed)
    if failed is None:
        return None
    message = f"compilecheck could not watch every compile: {failed.failure.kind}: {failed.failure.message}"
    return Problem(message, "Please report this.", traceback=failed.failure.traceback)


def cause_of(finding: Finding) -> object:
    """Return a key for the finding's cause. Findings with equal keys are reported as one."""
    place = finding.location
    return finding.rule, finding.library, (place.file, place.line) if place else finding.message


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """Return each cause once, with all its ranks and tests. The most frequent comes first, and notes last."""
    causes: dict[object, Finding] = {}
    for finding in findings:
        key = cause_of(finding)
        if earlier := causes.get(key):
            finding = dataclasses.replace(
                earlier if earlier.severity.reaches(finding.severity) else finding,
                causes=tuple(dict.fromkeys((*earlier.causes, *finding.causes))),
                count=max(earlier.count, finding.count),
                ranks=tuple(sorted({*earlier.ranks, *finding.ranks})),
                tests=tuple(sorted({*earlier.tests, *finding.tests})),
            )
        causes[key] = finding
    return sorted(causes.values(), key=lambda finding: (finding.severity is Severity.NOTE, -finding.count))


def _is_no_finding(event: Event) -> bool:
    """Return whether it is a break that torch's wrappers are made to have, or an error of the uncompiled code."""
    if not isinstance(event, BreakSeen):
        return False
    if not event.raised:
        return training.PARALLEL_WRAPPER.matches(Site(event.found))
    return event.found.error_kind in (ErrorKind.FAKE_FAILED, ErrorKind.EXCEPTION) and Site(event.found).op is None


def _merged_surveys(surveys: Sequence[BreaksSearched]) -> BreaksSearched:
    """Merge the surveys. Counts are running totals, and a parameter that is dead by a later break shows no tensor."""
    functions: list[Function] = sorted(
        (function for part in surveys for function in part.functions), key=lambda function: len(function.tensors)
    )
    counts = {(visits.file, visits.line): visits.count for part in surveys for visits in part.visits}
    return BreaksSearched(tuple(functions), tuple(Visits(*line, count) for line, count in counts.items()))
