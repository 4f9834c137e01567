"""Builds the closing report, which lists each cause once with the tests that it affects."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import pytest

from ..commands.results.watched import cause_of, merged
from ..model.codec import decode
from ..model.errors import UsageError
from ..model.phrases import counted
from ..model.report import Finding, NotChecked, Outcome, Problem, Report, Result, Severity
from ..render import formats, text
from ..render.literal import literal
from .judging import Unowned
from .settings import Settings

_ENDINGS: dict[int, str] = {
    pytest.ExitCode.INTERRUPTED: "was interrupted",
    pytest.ExitCode.INTERNAL_ERROR: "had an internal error",
    pytest.ExitCode.USAGE_ERROR: "was given a wrong argument",
    pytest.ExitCode.NO_TESTS_COLLECTED: "collected no test",
}


@dataclass(frozen=True)
class Verdict:
    test: str
    findings: tuple[Finding, ...]
    """These include the findings that the baseline knows."""
    gaps: tuple[NotChecked, ...]
    environment: dict[str, str]
    problem: Problem | None
    ran_through: bool
    failed_for_findings: bool
    compiled: bool
    is_marked: bool


class Summary:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config, self._settings = config, settings
        self._verdicts: dict[str, Verdict] = {}
        self._unowned: list[Unowned] = []
        self._failures_for_findings = 0
        self._closing_text = ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if fields := getattr(report, "compilecheck", None):
            verdict = decode(Verdict, fields)
            self._verdicts[verdict.test] = verdict
            self._failures_for_findings += verdict.failed_for_findings and report.failed
        self.add_unowned(decode(Unowned, fields) for fields in getattr(report, "compilecheck_unowned", ()))

    def add_unowned(self, unowned: Iterable[Unowned]) -> None:
        self._unowned += unowned

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(self._config, "workerinput") or self._config.option.collectonly:
            return
        settings, report, troubles = self._settings, self._report(), []
        failure = self._failure_of(session)
        if report.results[0].problem and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.INTERNAL_ERROR
        try:
            if settings.baseline:
                report = settings.baseline.settled(report, settings.policy, self._fully_watched_tests())
        except UsageError as error:
            troubles.append(str(error))
            failure = Problem(str(error))
        try:
            if settings.output:
                stored = report.failed_with(failure) if failure else report
                settings.output.write_text(formats.render(stored, settings.format, settings.start), encoding="utf-8")
        except OSError as error:
            troubles.append(str(error))
        self._closing_text = text.render_overview(report, verbose=self._config.option.verbose > 0)
        for trouble in troubles:
            self._closing_text += f"error: {literal(trouble)}\n"
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._closing_text:
            terminalreporter.section("compilecheck")
            terminalreporter.write(self._closing_text)

    def _failure_of(self, session: pytest.Session) -> Problem | None:
        """Return what went wrong in the session, other than our findings."""
        status, others = session.exitstatus, session.testsfailed - self._failures_for_findings
        if others > 0:
            return Problem(f"pytest counted {counted(others, 'failure')} that no finding caused")
        if status == pytest.ExitCode.OK or (status == pytest.ExitCode.TESTS_FAILED and self._failures_for_findings):
            return None
        return Problem(f"pytest {_ENDINGS.get(status, f'exited with status {int(status)}')}")

    def _fully_watched_tests(self) -> Iterator[str]:
        """Yield the tests that compiled and were watched to the end. No other can make a baseline entry stale."""
        for verdict in self._verdicts.values():
            if verdict.ran_through and verdict.compiled and not (verdict.gaps or verdict.problem):
                yield verdict.test

    def _report(self) -> Report:
        verdicts = [self._verdicts[test] for test in sorted(self._verdicts)]
        findings = merged(
            dataclasses.replace(finding, tests=(verdict.test,))
            for verdict in verdicts
            for finding in verdict.findings
            if finding.severity is not Severity.NOTE
        )
        findings.sort(key=lambda finding: -len(finding.tests))
        problems = [*(verdict.problem for verdict in verdicts), *(result.problem for result in self._unowned)]
        problem = next(filter(None, problems), None)
        outcome = Outcome.TARGET_ERROR if problem else self._settings.policy.outcome(findings)
        compiled = sum(verdict.compiled for verdict in verdicts)
        facts = {"tests": f"{len(verdicts)} checked, of which {compiled} compiled"}
        gaps = (*_idle(verdicts), *self._not_checked(verdicts, findings))
        result = Result("pytest", outcome, {}, tuple(findings), gaps, problem=problem, facts=facts)
        environment = next((verdict.environment for verdict in verdicts if verdict.environment), {})
        return Report("pytest", environment, (result,))

    def _not_checked(self, verdicts: list[Verdict], findings: list[Finding]) -> Iterator[NotChecked]:
        """Yield each gap once, with the first place where it occurred."""
        places: dict[NotChecked, set[str]] = defaultdict(set)
        for verdict in verdicts:
            for gap in verdict.gaps:
                places[gap].add(verdict.test)
        reported, baseline = set(map(cause_of, findings)), self._settings.baseline
        for result in self._unowned:
            unreported = (finding for finding in result.findings if cause_of(finding) not in reported)
            new = (finding for finding in unreported if not (baseline and baseline.knows(finding)))
            for gap in (*result.gaps, *map(_against_no_test, new)):
                places[gap].add(result.where)
        for gap, names in places.items():
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            yield NotChecked(f"{gap.what}, in {min(names)}{more}", gap.reason)


def _against_no_test(finding: Finding) -> NotChecked:
    place = f" at {finding.location.file}:{finding.location.line}" if finding.location else ""
    return NotChecked(f"{finding.rule}{place}", f"{finding.message}, which counts against no test")


def _idle(verdicts: list[Verdict]) -> Iterator[NotChecked]:
    idle = [verdict.test for verdict in verdicts if verdict.is_marked and verdict.ran_through and not verdict.compiled]
    for test in idle:
        yield NotChecked(test, "it is marked, but compiled nothing")
    if not idle and not any(verdict.compiled for verdict in verdicts):
        yield NotChecked("breaks and recompiles", "the tests that were checked compiled nothing")
