"""Defines the `compilecheck explain` command."""

import os
import re
import sys
from typing import Annotated

import typer

from ..model.errors import UsageError, advice
from . import options, reporting
from .reporting import Destination


def explain(
    subject: Annotated[
        str | None,
        typer.Argument(
            metavar="[RULE|FILE|-]", help="A rule's id, a log, or - for standard input. Leave it out to list the rules."
        ),
    ] = None,
    fail_on: options.FailOn = None,
    select: options.Select = None,
    ignore: options.Ignore = None,
    report_format: options.Format = "",
    output: options.Output = None,
) -> None:
    """Show a rule's page, or diagnose a pasted log.

    For a log, the exit status is 1 for findings, and 0 if there are none that compilecheck recognises.
    """
    from ..commands.explain import diagnose
    from ..environment.log import LARGEST_LOG
    from ..rules.catalog import RULES
    from . import pasting

    if subject is None or subject.lower() in RULES:
        _show_rules(subject and subject.lower(), Destination(report_format or "text", output))
        return
    if re.fullmatch(r"\w[\w-]*", subject) and not os.path.exists(subject):
        raise UsageError(f"unknown rule `{subject}`, and no file has that name. {advice(subject, RULES, most=20)}")
    config = options.settings()
    destination = Destination(report_format or config.format, output or config.output, baseline_file=config.baseline)
    policy = config.policy(fail_on, ignore, select)
    with pasting.opened(subject, LARGEST_LOG, destination.output) as chunks:
        report = diagnose(chunks, pasting.name_of(subject), policy)
    destination.finish(report)


def _show_rules(rule: str | None, destination: Destination) -> None:
    from ..render import json_, rule_pages
    from ..rules.catalog import RULES

    if destination.format not in ("text", "markdown", "html", "json"):
        raise UsageError("That format holds findings, not rule pages. Choose text, markdown, html or json.")
    chosen = [RULES[rule]] if rule else list(RULES.values())
    if destination.format == "json":
        text = json_.render_rules(chosen)
    elif destination.format == "html":
        from ..render import html

        text = html.render_rules(chosen)
    else:
        text = rule_pages.page(RULES[rule]) if rule else rule_pages.index(RULES.values(), links=False)
    if destination.format == "text" and destination.output is None and reporting.is_fancy(sys.stdout):
        text = rule_pages.for_terminal(text, reporting.width())
    reporting.deliver(text, destination.output)
