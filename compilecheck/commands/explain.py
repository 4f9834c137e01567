"""Diagnoses a pasted log."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

from ..environment.described import LARGEST_LISTING, described_in
from ..environment.facts import Environment, Host, System
from ..model.errors import UsageError
from ..model.report import NotChecked, Report, Result
from ..rules import logs
from ..settings.policy import Policy
from .results import overview

_LOOKS_LIKE_LISTING = ("pytorch version:", "[pip3] torch==", "\ntorch==")


def diagnose(chunks: Iterator[str], name: str, policy: Policy) -> Report:
    head = next(chunks, "")
    if not head.strip():
        raise UsageError(f"{name} is empty.")
    environment = _described_with(head[:LARGEST_LISTING], name)
    found = logs.findings(itertools.chain([head], chunks), environment)
    findings = [
        dataclasses.replace(finding, evidence=(f"line {number}: {finding.evidence[0]}", *finding.evidence[1:]))
        for number, finding in found
    ]
    kept = policy.kept(findings)
    notes = list(policy.notes(findings))
    if len(findings) >= logs.MOST_FINDINGS:
        notes.append(f"Only the first {logs.MOST_FINDINGS} places are listed.")
    gaps = []
    if not findings:
        notes.append(
            "compilecheck recognises nothing in this log, which does not mean that all is well. "
            "It knows failures of the environment, extension builds, graph breaks and recompiles. "
            "For a list of packages, use `compilecheck env --from`."
        )
    elif any(finding.rule not in logs.ENVIRONMENT_RULES for finding in kept):
        gaps.append(
            NotChecked("causes behind these", "a log shows only what torch met; `compilecheck trace` finds the rest")
        )
    result = Result(name, policy.outcome(kept), findings=kept, not_checked=tuple(gaps), notes=tuple(notes))
    return Report("explain", overview.versions(environment), (result,))


def _described_with(head: str, name: str) -> Environment:
    """Return the environment in the log. A bug report often holds `collect_env`, which makes the fix command exact."""
    lowered = head.lower()
    if any(mark in f"\n{lowered}" for mark in _LOOKS_LIKE_LISTING):
        with contextlib.suppress(UsageError):
            return described_in(head, name)
    return Environment(Host(System.WINDOWS if "\\site-packages\\" in lowered else None))
