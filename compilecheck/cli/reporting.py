"""From a report to its destination and the exit status."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TextIO

import typer

from ..model.errors import UsageError, choose
from ..model.files import require_output
from ..model.request import FORMATS
from . import terminal

if TYPE_CHECKING:
    from ..engine.baseline import Baseline
    from ..engine.policy import Policy
    from ..model.report import Report


@dataclass(frozen=True)
class Destination:
    """Made before the work, so that a wrong option does not cost its result."""

    format: str
    output: Path | None
    verbose: bool = False
    baseline_file: Path | None = None
    on_stderr: bool = False
    start: Path | None = None
    """The folder that the report's paths are relative to, if that is not the working directory."""

    def __post_init__(self) -> None:
        choose("format", self.format, FORMATS)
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
            terminal.deliver(self._rendered(report, stream), self.output, stream)
        raise typer.Exit(report.exit_status)

    def _rendered(self, report: "Report", stream: TextIO) -> str:
        from ..render.formats import render

        if self.format == "text" and self.output is None and stream.isatty():
            from ..render import text

            return text.render(report, verbose=self.verbose, colour=terminal.is_fancy(stream), width=terminal.width())
        return render(report, self.format, self.start or Path.cwd(), verbose=self.verbose)
