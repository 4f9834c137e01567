"""Sends a report and progress to their destinations, and sets the exit status."""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TextIO

import typer

from ..model.errors import UsageError, choose
from ..model.files import require_output
from ..model.request import FORMATS

_WIDEST = 120


if TYPE_CHECKING:
    from ..model.report import Report
    from ..settings.baseline import Baseline
    from ..settings.policy import Policy


@dataclass(frozen=True)
class Destination:
    """Says where and how a report is written. It is validated before the work, so a wrong option loses no result."""

    format: str
    output: Path | None
    verbose: bool = False
    baseline_file: Path | None = None
    on_stderr: bool = False
    start: Path | None = None
    """The report's paths are relative to this folder, or to the working directory if it is `None`."""
    statistics: bool = False

    def __post_init__(self) -> None:
        choose("format", self.format, FORMATS)
        if self.statistics and self.format not in ("text", "json"):
            raise UsageError("--statistics is shown as text or json.")
        require_output(self.output, self.baseline_file)

    def finish(self, report: "Report", policy: "Policy | None" = None, baseline: "Baseline | None" = None) -> NoReturn:
        stream = sys.stderr if self.on_stderr else sys.stdout
        try:
            if baseline and policy:
                report = baseline.settled(report, policy)
        except UsageError as error:
            from ..model.report import Problem

            report = report.failed_with(Problem(str(error)))
            raise
        finally:
            deliver(self._rendered(report, stream), self.output, stream)
            if self.output:
                deliver(self._summary(report), None, sys.stderr)
        raise typer.Exit(report.exit_status)

    def _summary(self, report: "Report") -> str:
        from ..render import literal, words

        return literal.one_line(f"{words.tally(report)}. The report is in {self.output}.") + "\n"

    def _rendered(self, report: "Report", stream: TextIO) -> str:
        from ..render.formats import render

        if self.statistics:
            from ..render import statistics

            return statistics.render(report, self.format)
        if self.format == "text" and self.output is None and stream.isatty():
            from ..render import text

            return text.render(report, verbose=self.verbose, colour=is_fancy(stream), width=width())
        return render(report, self.format, self.start or Path.cwd(), verbose=self.verbose)


def is_fancy(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def width() -> int:
    return min(shutil.get_terminal_size().columns, _WIDEST)


def deliver(text: str, output: Path | None = None, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    if output:
        try:
            output.write_text(text, encoding="utf-8")
            return
        except OSError as error:
            deliver(text, None, stream)
            raise UsageError(f"--output: cannot write `{output}`: {error.strerror}. The report is above.") from None
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except BrokenPipeError:  # `| head` has seen enough; the exit status still stands
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def status_line(*, in_logs_too: bool = False) -> Iterator[Callable[[str], None]]:
    """Yield a function that shows a status on standard error: beside a spinner on a terminal, or else as a line."""
    if not is_fancy(sys.stderr):
        yield lambda text: deliver(f"{text}\n" * in_logs_too, None, sys.stderr)
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("") as status:
        yield lambda text: status.update(Text(text))
