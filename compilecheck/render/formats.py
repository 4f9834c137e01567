"""Renders a report in the format that was asked for, and imports only that format's module."""

from pathlib import Path

from ..model.report import Report


def render(report: Report, report_format: str, start: Path, *, verbose: bool = False) -> str:
    """Return the report in this format. `start` is the folder that the report's paths are relative to."""
    if report_format == "json":
        from . import json_

        return json_.render(report)
    if report_format == "sarif":
        from . import sarif

        return sarif.render(report, start)
    if report_format == "github":
        from . import github

        return github.render(report, start)
    if report_format == "markdown":
        from . import markdown

        return markdown.render(report, verbose=verbose)
    if report_format == "html":
        from . import html

        return html.render(report, verbose=verbose)
    from . import text

    return text.render(report, verbose=verbose)
