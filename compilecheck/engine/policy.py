"""Which findings count."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..model.errors import choose
from ..model.report import Finding, Severity
from ..rules import RULES


@dataclass(frozen=True)
class Policy:
    fail_on: Severity = Severity.ERROR
    ignored: frozenset[str] = frozenset()

    @classmethod
    def validated(cls, fail_on: str, ignored: Iterable[str]) -> "Policy":
        threshold = Severity(choose("severity", fail_on, ("error", "warning")))
        return cls(threshold, frozenset(choose("rule", rule, RULES) for rule in ignored))

    def kept(self, findings: Iterable[Finding]) -> tuple[Finding, ...]:
        return tuple(finding for finding in findings if finding.rule not in self.ignored)
