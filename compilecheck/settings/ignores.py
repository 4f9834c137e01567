"""Applies the `# compilecheck: ignore[rule]` comments beside lines of code."""

import dataclasses
import os
import re
from collections.abc import Mapping

from ..model.errors import UsageError
from ..model.report import Finding, Location, Outcome, Problem, Result
from .policy import Policy, known_rule
from .source_files import source_file

_COMMENT = re.compile(r"#\s*compilecheck\s*:\s*ignore\b(?:\s*\[([^\]]*)\])?", re.IGNORECASE)


def without_ignored(result: Result, policy: Policy, start: str, copies: Mapping[str, str] | None = None) -> Result:
    """Drop the findings that a comment ignores. A bad comment in any file with a finding becomes the problem."""
    ignored: set[tuple[str, int, str]] = set()
    for file in dict.fromkeys(finding.location.file for finding in result.findings if finding.location):
        path = os.path.realpath(os.path.join(start, file))
        source = source_file((copies or {}).get(path, path))
        if source is None:
            continue
        for line, comment in source.comments.items():
            try:
                ignored.update((file, near, rule) for rule in rules_in(comment) for near in source.statement_at(line))
            except UsageError as error:
                if result.problem:
                    return result
                problem = Problem(str(error), location=Location(file, line, "", comment))
                return dataclasses.replace(result, outcome=Outcome.TARGET_ERROR, problem=problem)

    def is_ignored(finding: Finding) -> bool:
        return bool(finding.location and (finding.location.file, finding.location.line, finding.rule) in ignored)

    kept = policy.without(result, is_ignored)
    if count := len(result.findings) - len(kept.findings):
        note = f"{count} finding{'s are' if count > 1 else ' is'} ignored by a comment."
        return dataclasses.replace(kept, notes=(*kept.notes, note))
    return kept


def rules_in(comment: str) -> list[str]:
    rules: list[str] = []
    for match in _COMMENT.finditer(comment):
        if not (names := re.findall(r"""[^\s,"']+""", (match[1] or "").lower())):
            raise UsageError("this comment names no rule. Write it like `# compilecheck: ignore[ctypes, lock]`.")
        rules += map(known_rule, names)
    return rules
