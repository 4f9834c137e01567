"""Turns observed events into a test's result, or into a result that counts against no test."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..commands.results.library_calls import with_library_calls_merged
from ..commands.results.watched import findings_in, gaps_in, own_failure
from ..model.events import CheckerFailed, Event, Unchecked, each
from ..model.report import Finding, NotChecked, Outcome, Problem, Result, Severity
from ..settings.ignores import without_ignored
from ..settings.policy import Policy
from .watcher import Observed

_ADVICE_ON_CHILDREN = "`compilecheck run -m pytest` watches child processes"


@dataclass(frozen=True)
class Unowned:
    """Holds the findings of an import, a shared fixture, a teardown or a fork, for which no test fails."""

    where: str
    findings: tuple[Finding, ...]
    gaps: tuple[NotChecked, ...]
    problem: Problem | None


def judged(
    name: str, events: Sequence[Event], policy: Policy, start: Path, most_recompiles: int | None = None
) -> Result:
    """Return the result for these events. An error of ours becomes its problem, so that no test fails for it."""
    try:
        findings = findings_in(events, most_recompiles)
        kept = policy.kept(finding for finding in findings if finding.severity is not Severity.NOTE)
        unchecked = (NotChecked(event.what, event.reason) for event in each(events, Unchecked))
        gaps = (*gaps_in(events, _ADVICE_ON_CHILDREN), *unchecked)
        result = without_ignored(Result(name, policy.outcome(kept), {}, kept, gaps), policy, str(start))
        result = with_library_calls_merged(result)
    except Exception as error:
        result, events = Result(name, Outcome.INTERNAL_ERROR), [CheckerFailed.while_loading(error)]
    if problem := own_failure(events):
        return dataclasses.replace(result, outcome=Outcome.INTERNAL_ERROR, problem=problem)
    return result


def unowned_in(where: str, events: Sequence[Event], policy: Policy, start: Path) -> Iterator[Unowned]:
    """Yield a result if the events show a failing finding, a skipped check or a problem."""
    result = judged(where, events, policy, start)
    failing = tuple(finding for finding in result.findings if finding.severity.reaches(policy.fail_on))
    if failing or result.not_checked or result.problem:
        yield Unowned(where, failing, result.not_checked, result.problem)


def unowned(where: str, observed: Observed, policy: Policy, start: Path, test_file: Path | None) -> Iterator[Unowned]:
    yield from unowned_in(where, observed.unexpected(test_file), policy, start)
    yield from unowned_in(f"a fork in {where}", observed.in_forks, policy, start)
