"""`compilecheck explain`."""

import sys
from typing import Annotated

import typer

from ..model.errors import choose
from . import terminal


def explain(
    rule: Annotated[
        str | None, typer.Argument(metavar="[RULE]", help="A rule's id. Leave it out to list them all.")
    ] = None,
) -> None:
    """Show what a rule means, why it matters and how to mend it."""
    from ..render import rule_pages
    from ..rules import RULES

    if rule is None:
        markdown = rule_pages.index(RULES.values(), links=False)
    else:
        markdown = rule_pages.page(RULES[choose("rule", rule.lower(), RULES)])
    fancy = terminal.is_fancy(sys.stdout)
    terminal.deliver(rule_pages.for_terminal(markdown, terminal.width()) if fancy else markdown)
