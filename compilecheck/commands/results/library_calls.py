"""Merges the graph breaks beneath one call into a library into one finding."""

import dataclasses

from ...model.report import Finding, Result

_MOST_TELLING_FIRST = ("native-call", "ctypes", "compiler-disable", "data-dependent")


def with_library_calls_merged(result: Result) -> Result:
    """Return the result with one finding for each call. Ignored rules go first, so that one cannot hide another."""
    calls: dict[object, list[Finding]] = {}
    for number, finding in enumerate(result.findings):
        calls.setdefault((finding.adapt, finding.location) if finding.causes else number, []).append(finding)
    return dataclasses.replace(result, findings=tuple(map(_merged, calls.values())))


def _merged(findings: list[Finding]) -> Finding:
    ranks = {rule: rank for rank, rule in enumerate(_MOST_TELLING_FIRST)}
    first = min(findings, key=lambda finding: ranks.get(finding.rule, len(ranks)))
    causes = dict.fromkeys(cause for finding in (first, *findings) for cause in finding.causes)
    return dataclasses.replace(first, causes=tuple(causes), count=max(finding.count for finding in findings))
