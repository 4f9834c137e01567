"""Renders `--format github`, which is one workflow command of GitHub Actions for each finding."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..model.code import is_inside
from ..model.report import Location, NotChecked, Report, Result, Severity
from . import survey_table, words
from .literal import literal
from .sarif import anchor, is_in_a_file

_LEVELS = {Severity.ERROR: "error", Severity.WARNING: "warning", Severity.NOTE: "notice"}
_IN_A_MESSAGE = str.maketrans({"%": "%25", "\n": "%0A"})
_IN_A_PROPERTY = _IN_A_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def render(report: Report, start: Path) -> str:
    return "".join(f"{line}\n" for line in _commands(report, start))


def _commands(report: Report, start: Path) -> Iterator[str]:
    for result in report.results:
        # The lines of what remains after a fix are those of the changed file.
        for finding in words.shown_findings(result) if result.fix and result.fix.written else result.findings:
            text = "\n".join((f"{finding.message}.", *finding.evidence, *finding.notes, finding.remedy))
            yield _command(_LEVELS[finding.severity], finding.rule, text, _place(anchor(result, finding, start), start))
        if result.fix and result.fix.diff:
            yield _command("notice", "fix", result.fix.diff.replace("\r\n", "\n"), {})
        if problem := result.problem:
            place = _place(problem.location, start) if problem.location and is_in_a_file(problem.location) else {}
            yield _command("error", result.outcome.value, f"{result.target}: {problem.message}", place)
    if report.survey:
        table = (" | ".join(row) for row in (survey_table.HEADING, *survey_table.rows(report)))
        never = [f"never called: {', '.join(report.not_called)}"] * bool(report.not_called)
        yield _command("notice", "survey", "\n".join((*table, *never)), {})
        if report.survey.problem:
            yield _command("error", "survey", report.survey.problem.message, {})
    gaps = [(result.target, gap) for result in report.results for gap in _gaps(result)]
    gaps += ((report.survey.package, gap) for gap in report.survey.not_checked) if report.survey else ()
    lines = (f"{target}: not checked: {gap.what}: {gap.reason}" for target, gap in gaps)
    yield _command("notice", "summary", "\n".join((words.tally(report), *words.baseline(report.baseline), *lines)), {})


def _gaps(result: Result) -> tuple[NotChecked, ...]:
    return result.fix.not_proved if result.fix and result.fix.diff else result.not_checked


def _place(location: Location, start: Path) -> dict[str, object]:
    """Return the properties for the location. GitHub looks a file up from the root of the repository."""
    root, path = os.environ.get("GITHUB_WORKSPACE") or os.getcwd(), os.path.abspath(start / location.file)
    file = Path(os.path.relpath(path, root) if is_inside(path, root) else path).as_posix()
    return {"file": file, "line": max(location.line, 1), "col": location.column, "endColumn": location.end_column}


def _command(level: str, title: str, text: str, place: dict[str, object]) -> str:
    properties = ({"title": f"compilecheck ({title})"} | place).items()
    spelled = ",".join(f"{key}={literal(str(value)).translate(_IN_A_PROPERTY)}" for key, value in properties if value)
    return f"::{level} {spelled}::{literal(text).translate(_IN_A_MESSAGE)}"
