"""Renders `--format json`."""

import json
from collections.abc import Iterable

from ..model.codec import encode
from ..model.report import SCHEMA_VERSION, Report
from ..rules.rule import Rule


def render(report: Report) -> str:
    # ASCII only: a message may hold control codes, or half of a surrogate pair.
    return json.dumps({"schema_version": SCHEMA_VERSION, **encode(report)}, indent=2) + "\n"


def render_rules(rules: Iterable[Rule]) -> str:
    return (
        json.dumps({"schema_version": SCHEMA_VERSION, "command": "explain", "rules": encode(tuple(rules))}, indent=2)
        + "\n"
    )
