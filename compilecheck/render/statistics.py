"""Renders `--statistics`, which is the number of findings for each rule."""

import json
from collections import Counter

from ..model.report import Report
from . import words
from .literal import one_line


def render(report: Report, report_format: str) -> str:
    findings = [finding for result in report.results for finding in result.findings]
    counts = Counter(finding.rule for finding in findings).most_common()
    fixable = Counter(finding.rule for finding in findings if finding.fixable)
    if report_format == "json":
        rows = [{"rule": rule, "count": count, "fixable": fixable[rule]} for rule, count in counts]
        return json.dumps(rows, indent=2) + "\n"
    width = len(str(len(findings)))
    lines = [f"{count:{width}}  {rule}" + f" ({fixable[rule]} fixable)" * bool(fixable[rule]) for rule, count in counts]
    lines += (f"{result.target}: {result.problem.message}" for result in report.results if result.problem)
    if report.survey and report.survey.problem:
        lines.append(report.survey.problem.message)
    return "".join(f"{one_line(line)}\n" for line in (*lines, words.tally(report)))
