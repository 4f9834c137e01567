"""Decides which findings are shown, and which fail a check."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from ..model.errors import choose
from ..model.report import Finding, Outcome, Result, Severity


@dataclass(frozen=True)
class Policy:
    fail_on: Severity = Severity.ERROR
    ignored: frozenset[str] = frozenset()

    @classmethod
    def validated(cls, fail_on: str, ignored: Iterable[str]) -> "Policy":
        threshold = Severity(choose("severity", fail_on, ("error", "warning")))
        return cls(threshold, frozenset(map(known_rule, ignored)))

    def kept(self, findings: Iterable[Finding]) -> tuple[Finding, ...]:
        return tuple(finding for finding in findings if finding.rule not in self.ignored)

    def outcome(self, kept: Iterable[Finding]) -> Outcome:
        return Outcome.FINDINGS if any(finding.severity.reaches(self.fail_on) for finding in kept) else Outcome.PASS

    def without(self, result: Result, is_excused: Callable[[Finding], bool]) -> Result:
        kept = tuple(finding for finding in result.findings if not is_excused(finding))
        return replace(result, findings=kept, outcome=result.outcome if result.problem else self.outcome(kept))

    def notes(self, findings: Iterable[Finding]) -> Iterator[str]:
        if ignored := sum(finding.rule in self.ignored for finding in findings):
            yield f"{ignored} ignored finding{'s are' if ignored > 1 else ' is'} not shown."


def known_rule(rule: str) -> str:
    from ..rules.catalog import RULES  # a tenth of a second, which `env --quick` would feel

    return choose("rule", rule, RULES)
