"""Renders a rule's page, as `explain` prints it and as `docs/rules/` holds it."""

import io
import itertools
from collections.abc import Iterable

from ..rules.rule import Family, Rule


def page(rule: Rule) -> str:
    language = "text" if rule.family is Family.ENVIRONMENT else "python"
    return f"""\
# {rule.id}

{rule.summary}

Family: {rule.family.value}. Severity: {rule.severity.value}.

## Why it matters

{rule.why}

## Remedy

{rule.remedy}

## Reported

```{language}
{rule.bad}
```

## Not reported

```{language}
{rule.good}
```
"""


def index(rules: Iterable[Rule], *, links: bool) -> str:
    sections = ["# Rules\n\n`compilecheck explain RULE` prints a rule's page.\n"]
    for family, members in itertools.groupby(rules, key=lambda rule: rule.family):
        rows = "".join(
            f"| {f'[{rule.id}]({rule.id}.md)' if links else rule.id} | {rule.summary} |\n" for rule in members
        )
        sections.append(f"## {family.value}\n\n| Rule | Meaning |\n|---|---|\n{rows}")
    return "\n".join(sections)


def for_terminal(markdown: str, width: int) -> str:
    from rich.console import Console
    from rich.markdown import Markdown  # slow to import, and needed only here

    buffer = io.StringIO()
    Console(file=buffer, force_terminal=True, width=width).print(Markdown(markdown, code_theme="ansi_dark"))
    return buffer.getvalue()
