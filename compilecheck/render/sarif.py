"""`--format sarif`: SARIF 2.1.0, for code scanning."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from .. import __version__
from ..model.report import Finding, Location, Report, Result
from ..rules.catalog import RULES
from ..rules.rule import Rule
from . import words
from .literal import literal
from .sarif_anchor import anchor, is_in_a_file

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_BASE = "%SRCROOT%"
Json = dict[str, Any]


def render(report: Report, start: Path) -> str:
    findings = [(result, finding) for result in report.results for finding in result.findings]
    rules = sorted({finding.rule for _, finding in findings})
    invocation = {
        "executionSuccessful": report.exit_status < 2,
        "exitCode": report.exit_status,
        "toolExecutionNotifications": list(_notifications(report)),
    }
    run = {
        "tool": {"driver": {"name": "compilecheck", "version": __version__, "rules": [_rule(RULES[r]) for r in rules]}},
        "invocations": [invocation],
        "originalUriBaseIds": {_BASE: {"uri": start.absolute().as_uri().removesuffix("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "results": [_result(result, finding, rules.index(finding.rule), start) for result, finding in findings],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(rule: Rule) -> Json:
    return {
        "id": rule.id,
        "shortDescription": _message(rule.summary),
        "fullDescription": _message(" ".join(rule.why.split())),
        "help": _message(" ".join(rule.remedy.split())),
        "defaultConfiguration": {"level": rule.severity.value},
        "properties": {"tags": [rule.family.value.lower()]},
    }


def _result(result: Result, finding: Finding, rule_index: int, start: Path) -> Json:
    shown_at = anchor(result, finding, start)
    paragraphs = (f"{finding.message}.", *finding.evidence, *finding.notes, finding.remedy)
    entry: Json = {
        "ruleId": finding.rule,
        "ruleIndex": rule_index,
        "level": finding.severity.value,
        "message": _message("\n".join(paragraphs)),
        "locations": [_location(finding.location or shown_at, shown_at)],
        "occurrenceCount": finding.count,
        "properties": {"target": result.target, "ranks": finding.ranks, "tests": finding.tests},
    }
    if boundary := finding.boundary:
        place = _location(Location(boundary.file, boundary.line, boundary.function), shown_at)
        entry["relatedLocations"] = [{**place, "message": _message(words.change(boundary))}]
    if len(finding.call_path) > 1:
        steps = [
            {"location": {**_location(step, shown_at), "message": _message(step.function)}}
            for step in finding.call_path
        ]
        entry["codeFlows"] = [{"threadFlows": [{"locations": steps}]}]
    return entry


def _notifications(report: Report) -> Iterator[Json]:
    for result in report.results:
        if problem := result.problem:
            place = problem.location
            places = [_location(place, place)] if place and is_in_a_file(place) else []
            yield {"level": "error", "message": _message(f"{result.target}: {problem.message}"), "locations": places}
        for gap in result.not_checked:
            yield {"level": "note", "message": _message(f"{result.target}: not checked: {gap.what}: {gap.reason}")}
    for line in words.baseline(report.baseline):
        yield {"level": "note", "message": _message(line)}


def _location(place: Location, fallback: Location) -> Json:
    shown = place if is_in_a_file(place) else fallback
    path = Path(shown.file)
    relative = {"uri": quote(os.fsencode(path.as_posix())), "uriBaseId": _BASE}
    region = {"startLine": max(shown.line, 1), "startColumn": shown.column, "endColumn": shown.end_column}
    physical = {
        "artifactLocation": {"uri": path.as_uri()} if path.is_absolute() else relative,
        "region": {name: value for name, value in region.items() if value},
    }
    names = {"logicalLocations": [{"fullyQualifiedName": place.function, "kind": "function"}]} if place.function else {}
    return {"physicalLocation": physical, **names}


def _message(text: str) -> Json:
    """Braces would be placeholders, and `kernel[grid](x)` a link."""
    text = literal(text).replace("{", "{{").replace("}", "}}")
    return {"text": re.sub(r"[\\\[\]]", r"\\\g<0>", text) if "](" in text else text}
