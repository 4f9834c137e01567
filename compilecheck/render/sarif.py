"""Renders `--format sarif`, which is SARIF 2.1.0, for code scanning."""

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
from ..settings.source_files import source_file
from . import survey_table, words
from .literal import literal

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_BASE = "%SRCROOT%"
Json = dict[str, Any]
_PROJECT_FILES = ("pyproject.toml", "requirements.txt", "environment.yml", "setup.py", "setup.cfg", "README.md")


def render(report: Report, start: Path) -> str:
    findings = [(result, finding) for result in report.results for finding in result.findings]
    rules = sorted({finding.rule for _, finding in findings})
    invocation = {
        "executionSuccessful": report.exit_status < 2,
        "exitCode": report.exit_status,
        "toolExecutionNotifications": list(_notifications(report)),
    }
    driver = {"name": "compilecheck", "version": __version__, "rules": [_rule(RULES[rule]) for rule in rules]}
    run = {
        "tool": {"driver": driver},
        "invocations": [invocation],
        "originalUriBaseIds": {_BASE: {"uri": start.absolute().as_uri().removesuffix("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "results": [_result(result, finding, rules.index(finding.rule), start) for result, finding in findings],
    }
    if report.survey:
        run["properties"] = {
            "kernels": [dict(zip(survey_table.HEADING, row, strict=True)) for row in survey_table.rows(report)]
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
    if survey := report.survey:
        if survey.problem:
            yield {"level": "error", "message": _message(survey.problem.message)}
        for gap in survey.not_checked:
            yield {"level": "note", "message": _message(f"not checked: {gap.what}: {gap.reason}")}
    for kernel in report.not_called:
        yield {"level": "note", "message": _message(f"{kernel}: never called")}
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
    """Return a SARIF message, escaped so that braces are not placeholders and `kernel[grid](x)` is not a link."""
    text = literal(text).replace("{", "{{").replace("}", "}}")
    return {"text": re.sub(r"[\\\[\]]", r"\\\g<0>", text) if "](" in text else text}


def is_in_a_file(place: Location) -> bool:
    """Return whether the location is in a file. Code that `exec` ran has a name such as `<string>` instead."""
    return bool(place.file) and not place.file.startswith("<")


def anchor(result: Result, finding: Finding, start: Path) -> Location:
    """Return the nearest place in a file: the finding's own, its caller, its test, its target or the project's."""
    return next(_candidates(result, finding, start), Location(_PROJECT_FILES[0], 1, ""))


def _candidates(result: Result, finding: Finding, start: Path) -> Iterator[Location]:
    yield from (place for place in (finding.location, *reversed(finding.call_path)) if place and is_in_a_file(place))
    # The target of `env` is an interpreter or a listing, and only a listing can be part of the project.
    for name in (*finding.tests, result.target, *_PROJECT_FILES):
        file, _, inner = name.partition(":")
        if (file.endswith(".py") or _is_listing(file)) and _is_file(start / file):
            yield Location(file, _definition_line(start / file, inner), "")


def _is_listing(file: str) -> bool:
    return not Path(file).is_absolute() and not Path(file).name.startswith("python")


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a target's name may be too long for a file's
        return False


def _definition_line(path: Path, qualified_name: str) -> int:
    name = re.split(r"[:.]", qualified_name.partition("[")[0])[-1]
    source = source_file(str(path)) if name else None
    found = source and re.search(rf"\b(?:def|class) +{re.escape(name)}\b", source.text)
    return found.string.count("\n", 0, found.start()) + 1 if found else 1
