"""Defines the report that the commands return in Python."""

from dataclasses import dataclass

from ..model.report import Finding, Outcome, Report, Result
from ..render import json_, markdown, text


@dataclass(frozen=True, repr=False)
class CheckReport(Report):
    """Holds the report on one callable. It prints as the command's does, and is true if it passed."""

    @property
    def result(self) -> Result:
        return self.results[0]

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.result.findings

    @property
    def passed(self) -> bool:
        return self.result.outcome is Outcome.PASS

    def to_json(self) -> str:
        return json_.render(self)

    def to_text(self, *, verbose: bool = False) -> str:
        return text.render(self, verbose=verbose)

    def to_markdown(self, *, verbose: bool = False) -> str:
        return markdown.render(self, verbose=verbose)

    def to_html(self, *, verbose: bool = False) -> str:
        from ..render import html  # it loads a template engine

        return html.render(self, verbose=verbose)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.to_text().rstrip()

    def _repr_html_(self) -> str:
        return text.render_for_notebook(self)
