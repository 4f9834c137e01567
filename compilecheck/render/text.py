"""Renders `--format text`."""

import dataclasses
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from ..model.report import (
    BackendResult,
    Bench,
    Boundary,
    Finding,
    Fix,
    Location,
    Outcome,
    Pace,
    Problem,
    Report,
    Result,
    Severity,
    Status,
)
from . import survey_table, words
from .literal import diff_line, literal, one_line

PLAIN_WIDTH = 110
_GUTTER = "bold blue"
_SEVERITY_STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow", Severity.NOTE: "bold cyan"}
_STATUS_STYLES = {Status.PASS: "bold green", Status.FAIL: "bold red", Status.SKIPPED: "dim"}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
_PACE_STYLES = {Pace.FASTER: "green", Pace.SLOWER: "red"}
_LONGEST_PATH = 7
_MOST_TESTS = 10
_WORD = re.compile(r"(?:`[^`]{1,70}`|\S)+")


def render(report: Report, *, verbose: bool = False, colour: bool = False, width: int = PLAIN_WIDTH) -> str:
    page = _Page(verbose, width, keeps_order=report.command in ("run", "pytest"))
    lines = page.report(report)
    if not colour:
        return _plain(lines)
    buffer = io.StringIO()
    Console(file=buffer, force_terminal=True, color_system="standard", soft_wrap=True).print(Text("\n").join(lines))
    return buffer.getvalue()


def render_for_notebook(report: Report) -> str:
    """Return the coloured text as HTML. It has no style sheet, which would change the whole notebook."""
    console = Console(file=io.StringIO(), record=True, soft_wrap=True, force_jupyter=False)
    console.print(Text("\n").join(_Page(False, PLAIN_WIDTH, keeps_order=False).report(report)))
    return console.export_html(inline_styles=True, code_format="<pre>{code}</pre>")


def render_findings(result: Result, *, verbose: bool = False) -> str:
    """Return the text of a test's failure, which pytest gives a heading and sums up by its first line."""
    causes = dict.fromkeys(finding.rule for finding in result.findings)
    headline = f"compilecheck: {', '.join(causes) or result.outcome.value}\n"
    return headline + _plain(_Page(verbose, PLAIN_WIDTH, keeps_order=True).body(result)).rstrip()


def render_overview(report: Report, *, verbose: bool = False) -> str:
    """Return the summary for the end of a pytest run, whose failures have already shown each cause in full."""
    page = _Page(verbose, PLAIN_WIDTH, keeps_order=True)
    return _plain([*page.overview(report.results[0]), *page.summary(report)])


class _Verbatim(Text):
    """Keeps a line of a diff exactly, so that it still applies when the report is piped into `git apply`."""

    def __init__(self, text: str, style: str) -> None:
        super().__init__(text, style)
        self.exact = text


def _plain(lines: Iterable[Text]) -> str:
    return "".join(f"{line.exact if isinstance(line, _Verbatim) else line.plain.rstrip()}\n" for line in lines)


class _Page:
    def __init__(self, verbose: bool, width: int, *, keeps_order: bool) -> None:
        self._verbose, self._width, self._keeps_order = verbose, width, keeps_order

    def report(self, report: Report) -> list[Text]:
        results = survey_table.shown_in_full(report, verbose=self._verbose)
        lines = [line for result in results for line in (*self.result(result), Text())]
        return [*lines, *self.survey(report), *self.summary(report)]

    def result(self, result: Result) -> Iterator[Text]:
        yield Text(one_line(result.target), "bold underline")
        if function := words.through(result):
            yield from self._paragraph(Text("  through    ", "dim"), function)
        if inputs := result.inputs:
            arguments = ", ".join(inputs.arguments) or "none"
            yield from self._paragraph(Text("  inputs     ", "dim"), f"{arguments} ({words.source_of(inputs)})")
        for name, value in result.facts.items():
            yield from self._paragraph(Text(f"  {name:11}", "dim"), value)
        if result.output:
            for number, line in enumerate(literal(result.output.rstrip()).split("\n")):
                yield Text.assemble((f"  {'' if number else 'printed':11}", "dim"), line)
        if result.fix and result.fix.diff:
            yield from self._fix(result.fix, result)
            return
        if result.bench:
            yield from self._paragraph(Text("  timed      ", "dim"), words.setting(result.bench))
        if not result.problem or any(backend.status is not Status.SKIPPED for backend in result.backends.values()):
            yield from self._runs(words.listed_backends(result))
        if failure := survey_table.adapt_failure(result):
            yield from self._paragraph(Text("  with adapt ", "dim"), failure)
        if result.bench:
            yield Text()
            yield from _timings(result.bench)
            if shares := words.shares(result.bench, verbose=self._verbose):
                yield Text()
                yield from self._paragraph(Text("  time       ", "dim"), shares)
        if result.probes:
            yield Text()
            yield from self._runs(result.probes)
        yield from self.body(result)

    def survey(self, report: Report) -> Iterator[Text]:
        if not report.survey:
            return
        rows = [[one_line(cell) for cell in row] for row in (survey_table.HEADING, *survey_table.rows(report))]
        rows = [[row[0].strip("`"), *row[1:]] for row in rows]
        widths = [max(map(cell_len, column)) + 2 for column in zip(*rows, strict=True)][:-1]
        for number, row in enumerate(rows if report.results else ()):
            cells = "".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=False))
            yield _line(Text(cells, "" if number else "dim"), row[-1:], "" if number else "dim")
        if report.not_called:
            yield Text()
            yield from self._paragraph(Text("never called: ", "bold"), ", ".join(report.not_called))
        for gap in report.survey.not_checked:
            yield from self._paragraph(Text("not checked: ", "bold"), f"{gap.what}: {gap.reason}")
        if not self._verbose and any(result.not_checked for result in report.results):
            yield Text("-v lists what was not checked for each kernel.", "dim")
        if report.survey.problem:
            yield from self._problem(Outcome.TARGET_ERROR, report.survey.problem)
        yield Text()

    def _fix(self, made: Fix, result: Result) -> Iterator[Text]:
        yield Text()
        for line in made.diff.removesuffix("\n").split("\n"):
            style = "bold" if line.startswith(("+++ ", "--- ")) else _DIFF_STYLES.get(line[0], "")
            yield _Verbatim(diff_line(line), style)
        for edit in made.edits:
            yield Text()
            yield from self._paragraph(
                Text(f"fixes[{', '.join(edit.rules)}]: ", "bold green"), edit.description, "bold", 2
            )
            for note in edit.notes:
                yield from self._remark("  ", "note", note)
            if edit.changes_behaviour:
                yield from self._remark("  ", "changes behaviour", edit.changes_behaviour)
        yield Text()
        for statement in made.proved:
            yield from self._paragraph(Text("proved: ", "bold green"), statement)
        for gap in made.not_proved:
            yield from self._paragraph(Text("not proved: ", "bold"), f"{gap.what}: {gap.reason}")
        if made.remaining:
            yield Text()
            yield Text("What is left, with the line numbers of the changed code:", "bold")
        yield from self.body(dataclasses.replace(result, findings=made.remaining, not_checked=()))

    def body(self, result: Result) -> Iterator[Text]:
        for number, (boundary, findings) in enumerate((_in_runs if self._keeps_order else _grouped)(result.findings)):
            yield from self._group(boundary, findings, is_first=number == 0)
        if result.problem:
            yield Text()
            yield from self._problem(result.outcome, result.problem)
        if result.adapted or result.notes or result.not_checked:
            yield Text()
        yield from self._remarks(result)

    def overview(self, result: Result) -> Iterator[Text]:
        for finding in result.findings:
            yield from self._headline(finding)
            if place := finding.location:
                yield Text(one_line(f"  --> {place.file}:{place.line}"))
            yield from self._tests("  ", finding.tests)
        if result.problem:
            yield from self._problem(result.outcome, result.problem)
        yield from self._remarks(result)
        for name, value in result.facts.items():
            yield Text(f"{name}: {value}")

    def _remarks(self, result: Result) -> Iterator[Text]:
        for kernel in result.adapted:
            yield from self._paragraph(Text("adapted: ", "bold"), words.adapted(kernel))
        for note in result.notes:
            yield from self._paragraph(Text("note: ", "bold"), note)
        for gap in result.not_checked:
            yield from self._paragraph(Text("not checked: ", "bold"), f"{gap.what}: {gap.reason}")

    def summary(self, report: Report) -> Iterator[Text]:
        findings = [finding for result in report.results for finding in words.shown_findings(result)]
        versions = words.versions(report)
        is_all_clear = report.command != "explain" or findings
        for line in words.baseline(report.baseline):
            yield from self._paragraph(Text("baseline: ", "bold"), line)
        yield Text.assemble(
            (words.tally(report), "bold red" if report.exit_status else "bold green" if is_all_clear else "bold"),
            (one_line(f" ({versions})") if versions else "", "dim"),
        )
        if command := words.fixable(report):
            yield Text(one_line(command), "dim")
        if findings:
            yield Text(f"For more about a rule, run `compilecheck explain {findings[0].rule}`.", "dim")

    def _runs(self, runs: Mapping[str, BackendResult]) -> Iterator[Text]:
        column = max([11, *(len(name) + 2 for name in runs)])
        for name, run in runs.items():
            status = Text(f"{run.status.value:9}", _STATUS_STYLES[run.status])
            yield from self._paragraph(Text.assemble(f"  {one_line(name):{column}}", status), words.remark(run))

    def _group(self, boundary: Boundary | None, findings: list[Finding], *, is_first: bool) -> Iterator[Text]:
        if boundary:
            yield Text()
            yield Text.assemble(
                (f"== {one_line(words.change(boundary))}", "bold magenta"),
                (f" ({one_line(boundary.file)}:{boundary.line})", "dim"),
            )
        elif not is_first:
            yield Text()
            yield Text("== Elsewhere", "bold magenta")
        # What several findings in a row have in common is said once, after the last of them.
        for previous, finding, following in zip([None, *findings], findings, [*findings[1:], None], strict=False):
            same_place = previous is not None and not finding.evidence and previous.location == finding.location
            if not same_place:
                yield Text()
            yield from self._finding(finding, following, excerpt=not same_place)

    def _finding(self, finding: Finding, following: Finding | None, *, excerpt: bool) -> Iterator[Text]:
        yield from self._headline(finding)
        margin = _margin(finding.location)
        if excerpt:
            times = words.frequency(finding)
            yield from _excerpt(finding.location, _SEVERITY_STYLES[finding.severity], times and f"runs {times}")
        yield from self._path(margin, finding.call_path)
        if finding.ranks:
            yield from self._remark(margin, "ranks" if len(finding.ranks) > 1 else "rank", words.ranks(finding.ranks))
        yield from self._tests(margin, finding.tests)
        for line in finding.evidence:
            yield from self._remark(margin, "evidence", line)
        for line in words.inner_causes(finding, verbose=self._verbose):
            yield from self._remark(margin, "inside", line)
        for note in finding.notes:
            if not following or note not in following.notes:
                yield from self._remark(margin, "note", note)
        if not following or following.remedy != finding.remedy:
            yield from self._remark(margin, "help", finding.advice)
            if finding.command:  # never wrapped, so that it can be copied
                yield Text(f"{margin}         {one_line(finding.command)}", "bold green")
        if finding.repro:  # never wrapped, so that it can be copied
            yield Text.assemble((f"{margin} = ", _GUTTER), ("repro: ", "bold"), one_line(finding.repro))
        if self._verbose and finding.torch_error:
            yield from _quoted(margin, "torch's error", finding.torch_error)

    def _headline(self, finding: Finding) -> Iterator[Text]:
        lead = Text(f"{finding.severity.value}[{finding.rule}]: ", _SEVERITY_STYLES[finding.severity])
        return self._paragraph(lead, finding.message + " (fixable)" * finding.fixable, "bold", indent=2)

    def _tests(self, margin: str, tests: Sequence[str]) -> Iterator[Text]:
        shown = tests if self._verbose or len(tests) <= _MOST_TESTS + 1 else tests[:_MOST_TESTS]
        for test in shown:  # never wrapped, so that it can be copied
            yield Text.assemble((f"{margin} = ", _GUTTER), ("test: ", "bold"), one_line(test))
        if len(shown) < len(tests):
            yield Text(f"{margin}   and {len(tests) - len(shown)} more, which -v lists")

    def _problem(self, outcome: Outcome, problem: Problem) -> Iterator[Text]:
        yield from self._paragraph(Text(f"{outcome.value}: ", "bold red"), problem.message, "bold", indent=2)
        margin = _margin(problem.location)
        yield from _excerpt(problem.location, "bold red", "")
        yield from self._path(margin, problem.call_path)
        if problem.remedy:
            yield from self._remark(margin, "help", problem.remedy)
        if problem.output:
            yield from _quoted(margin, "output", problem.output)
        if self._verbose and problem.traceback:
            yield from _quoted(margin, "traceback", problem.traceback)

    def _path(self, margin: str, path: Sequence[Location]) -> Iterator[Text]:
        if len(path) < 2:
            return
        if len(path) > _LONGEST_PATH and not self._verbose:  # decorators would crowd out the frames that tell
            path = [*(step for step in path[:-1] if "wrap" not in step.function.partition(".")[2]), path[-1]]
        steps, file = [], None
        for place in path:
            name = place.file.replace("\\", "/").rpartition("/")[2]
            steps.append(
                f"{place.function}\xa0({name + ':' if place.file != file else 'line' + chr(0xA0)}{place.line})"
            )
            file = place.file
        if len(steps) > _LONGEST_PATH and not self._verbose:
            steps[3:-3] = [f"{len(steps) - 6}\xa0more"]
        yield from self._remark(margin, "path", " -> ".join(steps))

    def _remark(self, margin: str, label: str, text: str) -> Iterator[Text]:
        yield from self._paragraph(Text.assemble((f"{margin} = ", _GUTTER), (f"{label}: ", "bold")), text)

    def _paragraph(self, lead: Text, text: str, style: str = "", indent: int | None = None) -> Iterator[Text]:
        """Wrap between words, but not inside `code`, so that it can be copied."""
        hang = " " * (lead.cell_len if indent is None else indent)
        for source_line in literal(text).split("\n"):
            line: list[str] = []
            for word in _WORD.findall(source_line.replace("\xa0", "\0")):
                if line and lead.cell_len + cell_len(" ".join([*line, word])) > self._width:
                    yield _line(lead, line, style)
                    lead, line = Text(hang), []
                line.append(word.replace("\0", " "))
            yield _line(lead, line, style)
            lead = Text(hang)


def _line(lead: Text, pieces: list[str], style: str) -> Text:
    body = Text(" ".join(pieces), style)
    body.highlight_regex(r"`[^`]*`", "cyan")
    return Text.assemble(lead, body)


def _timings(timed: Bench) -> Iterator[Text]:
    rows = words.timing_table(timed)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    styles = ["dim", *(_PACE_STYLES.get(timing.pace or Pace.SAME, "") for timing in timed.timings.values())]
    for row, style in zip(rows, styles, strict=True):
        yield Text("  " + "   ".join(map(str.ljust, row, widths)), style)


def _grouped(findings: Sequence[Finding]) -> list[tuple[Boundary | None, list[Finding]]]:
    groups: dict[Boundary | None, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(finding.boundary, []).append(finding)
    return sorted(groups.items(), key=lambda group: group[0] is None)


def _in_runs(findings: Sequence[Finding]) -> list[tuple[Boundary | None, list[Finding]]]:
    return [(boundary, list(run)) for boundary, run in itertools.groupby(findings, lambda finding: finding.boundary)]


def _margin(location: Location | None) -> str:
    return " " * max(len(str(location.line)) if location else 0, 2)


def _excerpt(location: Location | None, style: str, label: str) -> Iterator[Text]:
    if location is None:
        return
    margin, source = _margin(location), location.source
    column = f":{location.column}" if location.column else ""
    yield Text.assemble((f"{margin}--> ", _GUTTER), one_line(f"{location.file}:{location.line}{column}"))
    if not source.strip():
        return
    indentation = len(source) - len(source.lstrip())
    start = location.column - 1 if location.column else indentation
    end = location.end_column - 1 if location.end_column else len(source)
    before, marked = (cell_len(literal(part)) for part in (source[indentation:start], source[start:end]))
    yield Text(f"{margin} |", _GUTTER)
    yield Text.assemble((f"{location.line:>{len(margin)}} | ", _GUTTER), literal(source[indentation:]))
    yield Text.assemble((f"{margin} | ", _GUTTER), (f"{' ' * before}{'^' * max(marked, 1)} {label}".rstrip(), style))


def _quoted(margin: str, label: str, text: str) -> Iterator[Text]:
    yield Text.assemble((f"{margin} = ", _GUTTER), (f"{label}:", "bold"))
    for line in literal(text.rstrip()).split("\n"):
        yield Text(f"{margin}     {line}", "dim")
