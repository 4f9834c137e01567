"""Renders `--format markdown`, for a bug report."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence

from .. import __version__
from ..model.report import BackendResult, Finding, Fix, Location, Problem, Report, Result
from . import survey_table, words
from .literal import literal, one_line

_CODE = re.compile(r"`([^`\n]+)`")
_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$!#]")
_LINKED = re.compile(r"\S*(?:@\w|#\d|://|www\.|:[a-z_+-]+:)\S*")
"""Matches words that GitHub would turn into a mention, a link or an emoji, escaped or not."""


def render(report: Report, *, verbose: bool = False) -> str:
    results = survey_table.shown_in_full(report, verbose=verbose)
    blocks = [*_survey(report), *(block for result in results for block in _result(report.command, result, verbose))]
    blocks += (f"Baseline: {_prose(line)}" for line in words.baseline(report.baseline))
    made_with = ", ".join(filter(None, (f"compilecheck {__version__}", words.versions(report))))
    blocks.append(f"**{_prose(words.tally(report))}** ({_prose(made_with)})")
    return "\n\n".join(blocks) + "\n"


def _survey(report: Report) -> Iterator[str]:
    if not report.survey:
        return
    yield f"## compilecheck survey: {_code(report.survey.package)}"
    if report.results:
        yield _table(survey_table.HEADING, [list(map(_prose, row)) for row in survey_table.rows(report)])
    if report.not_called:
        yield f"Never called: {', '.join(map(_code, report.not_called))}"
    yield from (f"Not checked: {_prose(gap.what)}: {_prose(gap.reason)}" for gap in report.survey.not_checked)
    if report.survey.problem:
        yield from _problem(report.survey.problem, verbose=False)


def _result(command: str, result: Result, verbose: bool) -> Iterator[str]:
    yield f"## compilecheck {command}: {_code(result.target)}"
    if function := words.through(result):
        yield f"Called through {_code(function)}"
    if failure := survey_table.adapt_failure(result):
        yield f"With adapt: {_prose(failure)}"
    if result.inputs:
        arguments = ", ".join(result.inputs.arguments) or "none"
        yield f"Inputs: {_code(arguments)} ({_prose(words.source_of(result.inputs))})"
    if result.facts:
        yield _table(("Part", "Found"), [(name, _prose(value)) for name, value in result.facts.items()])
    for heading, runs in (("Backend", words.listed_backends(result)), ("Probe", result.probes)):
        if runs:
            yield _table((heading, "Status", "Remark"), [_run(name, run) for name, run in runs.items()])
    if result.bench:
        columns, *rows = words.timing_table(result.bench)
        yield f"Timed: {_prose(words.setting(result.bench))}"
        yield _table([column.capitalize() for column in columns], rows)
        if shares := words.shares(result.bench, verbose=verbose):
            yield f"Time: {_prose(shares)}"
    if result.fix and result.fix.diff:
        yield from _fix(result.fix)
    for finding in words.shown_findings(result):
        yield from _finding(finding, verbose)
    if result.problem:
        yield f"### {result.outcome.value}"
        yield from _problem(result.problem, verbose)
    remarks = [f"- Adapted: {_prose(words.adapted(kernel))}" for kernel in result.adapted]
    remarks += (f"- Note: {_prose(note)}" for note in result.notes)
    remarks += (f"- Not checked: {_prose(gap.what)}: {_prose(gap.reason)}" for gap in result.not_checked)
    if remarks:
        yield "### Remarks\n\n" + "\n".join(remarks)


def _fix(made: Fix) -> Iterator[str]:
    yield _fenced(made.diff.replace("\r\n", "\n"), "diff")
    lines = []
    for edit in made.edits:
        behaviour = [f"Changes behaviour: {edit.changes_behaviour}"] if edit.changes_behaviour else []
        lines += [f"- {_prose(edit.description)}", *(f"  - {_prose(note)}" for note in (*edit.notes, *behaviour))]
    lines += (f"- Proved: {_prose(statement)}" for statement in made.proved)
    lines += (f"- Not proved: {_prose(gap.what)}: {_prose(gap.reason)}" for gap in made.not_proved)
    yield "\n".join(lines)


def _run(name: str, run: BackendResult) -> tuple[str, ...]:
    return _prose(name), run.status.value, _prose(words.remark(run))


def _finding(finding: Finding, verbose: bool) -> Iterator[str]:
    yield f"### {finding.severity.value}: `{finding.rule}`{' (fixable)' * finding.fixable}"
    yield f"Cause: {_prose(finding.message)}"
    times = words.frequency(finding)
    yield from _place(finding.location, finding.call_path, times and f", run {times}")
    if finding.ranks:
        yield f"Ranks: {words.ranks(finding.ranks)}"
    if finding.tests:
        yield f"Tests: {', '.join(map(_code, finding.tests))}"
    if finding.evidence:
        yield _fenced("\n".join(finding.evidence))
    yield from (f"Inside: {_prose(line)}" for line in words.inner_causes(finding, verbose=verbose))
    yield from (f"Note: {_prose(note)}" for note in finding.notes)
    if boundary := finding.boundary:
        yield f"Change: {_prose(words.change(boundary))}, at {_code(f'{boundary.file}:{boundary.line}')}"
    yield f"Remedy: {_prose(finding.advice)}"
    if finding.command:
        yield _fenced(finding.command, "sh")
    if finding.repro:
        yield f"Repro: {_code(finding.repro)}"
    if verbose and finding.torch_error:
        yield _folded("torch's error", finding.torch_error)


def _problem(problem: Problem, verbose: bool) -> Iterator[str]:
    yield f"Cause: {_prose(problem.message)}"
    yield from _place(problem.location, problem.call_path, "")
    if problem.remedy:
        yield f"Remedy: {_prose(problem.remedy)}"
    if problem.output:
        yield _folded("Output", problem.output)
    if verbose and problem.traceback:
        yield _folded("Traceback", problem.traceback)


def _place(location: Location | None, path: Sequence[Location], more: str) -> Iterator[str]:
    if location is None:
        return
    route = f", by way of {' → '.join(_code(step.function) for step in path)}" if len(path) > 1 else ""
    yield f"At {_code(f'{location.file}:{location.line}')}{route}{more}"
    if location.source.strip():
        yield _fenced(location.source.strip(), "python")


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    # A bar ends a cell even inside code.
    cells = ([re.sub(r"(?<!\\)\|", r"\\|", cell) for cell in row] for row in (heading, ["---"] * len(heading), *rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _prose(text: str) -> str:
    """Return the text as one line, with what was between backticks as code and everything else escaped."""
    pieces = _CODE.split(" ".join(literal(text).split()))
    return "".join(_code(piece) if index % 2 else _plain(piece) for index, piece in enumerate(pieces))


def _plain(text: str) -> str:
    parts = re.split(r"( )", _without_home(text))
    return "".join(_code(part) if _LINKED.fullmatch(part[:200]) else _MARKUP.sub(r"\\\g<0>", part) for part in parts)


def _code(text: str) -> str:
    text = one_line(_without_home(text))
    ticks = _ticks(text, at_least=1)
    padding = " " if "`" in text else ""
    return f"{ticks}{padding}{text}{padding}{ticks}"


def _fenced(text: str, language: str = "text") -> str:
    text = literal(_without_home(text, is_command=language == "sh")).rstrip()
    fence = _ticks(text, at_least=3)
    return f"{fence}{language}\n{text}\n{fence}"


def _folded(summary: str, text: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{_fenced(text)}\n\n</details>"


def _ticks(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def _without_home(text: str, *, is_command: bool = False) -> str:
    home = os.path.expanduser("~").rstrip("/\\")
    if len(home) < 3:
        return text
    if is_command and os.name == "nt":
        return text.replace(home, "%USERPROFILE%")
    if is_command:  # the shell expands a tilde only outside quotes
        text = text.replace(shlex.quote(f"{home}/ ").removesuffix(" '"), "~/'")
    return re.sub(rf"(?:(?<![\w./\\-])|(?<=-[IL])){re.escape(home)}(?![\w-]|\.\w)", "~", text)
