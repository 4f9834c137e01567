"""Renders `--format html`, as one file with no script and nothing to fetch."""

import functools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from ... import __version__
from ...model.report import Bench, Location, Report
from ...rules.catalog import RULES
from ...rules.rule import Rule
from .. import rule_pages, survey_table, words
from ..literal import literal

_CODE = re.compile(r"`([^`\n]+)`")
_DIFF_KINDS = {"+": "added", "-": "removed", "@": "hunk"}


class Bar(NamedTuple):
    """Holds the measures of a timing bar, in per cent of the chart's width."""

    median: float
    low: float
    spread: float


def render(report: Report, *, verbose: bool = False) -> str:
    findings = (finding for result in report.results for finding in (*result.findings, *words.shown_findings(result)))
    rules = [RULES[rule] for rule in dict.fromkeys(finding.rule for finding in findings)]
    return _templates().get_template("report.html").render(report=report, verbose=verbose, rules=rules)


def render_rules(rules: Iterable[Rule]) -> str:
    pages = {rule.id: _from_markdown(rule_pages.page(rule)) for rule in rules}
    return _templates().get_template("rules.html").render(pages=pages, rules=RULES)


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(os.path.dirname(__file__)),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(words=words, survey_table=survey_table, version=__version__)
    environment.filters.update(
        prose=_prose, markdown=_from_markdown, marked=_marked, diff_lines=_diff_lines, bars=_bars
    )
    return environment


def _visible(value: Any) -> Any:
    """Spell out characters that would reorder or hide the text around them, which HTML escaping leaves in."""
    return Markup(literal(value)) if isinstance(value, Markup) else literal(str(value))


def _prose(text: str) -> Markup:
    """Return the text as HTML, with what was between backticks as code and everything else escaped."""
    pieces = enumerate(_CODE.split(text))
    return Markup().join(Markup("<code>{}</code>").format(piece) if index % 2 else piece for index, piece in pieces)


def _from_markdown(own_text: str) -> Markup:
    from markdown_it import MarkdownIt

    return Markup(MarkdownIt("commonmark", {"html": False}).render(own_text))


def _marked(place: Location) -> Markup:
    source, indentation = place.source, len(place.source) - len(place.source.lstrip())
    if not place.column:
        return Markup.escape(source[indentation:])
    start, end = place.column - 1, place.end_column - 1 if place.end_column else len(source)
    return Markup("{}<mark>{}</mark>{}").format(source[indentation:start], source[start:end], source[end:])


def _diff_lines(diff: str) -> Iterator[tuple[str, str]]:
    for line in diff.replace("\r\n", "\n").removesuffix("\n").split("\n"):
        yield "file" if line.startswith(("+++ ", "--- ")) else _DIFF_KINDS.get(line[:1], "kept"), line


def _bars(timed: Bench) -> dict[str, Bar]:
    scale = 100 / max(timing.high for timing in timed.timings.values())
    spans = {way: (timing.median, timing.low, timing.high - timing.low) for way, timing in timed.timings.items()}
    return {way: Bar(*(round(part * scale, 2) for part in span)) for way, span in spans.items()}
