"""Decides which findings are shown, and which fail a check."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..model.errors import choose
from ..model.report import Finding, Outcome, Result, Severity


@dataclass(frozen=True)
class Policy:
    fail_on: Severity = Severity.ERROR
    ignored: frozenset[str] = frozenset()

    @classmethod
    def validated(cls, fail_on: str, ignored: Iterable[str], selected: Sequence[str] = ()) -> "Policy":
        threshold = Severity(choose("severity", fail_on, ("error", "warning")))
        left_out = rules_named(["all"]) if selected else frozenset()
        # As in Ruff, the narrower name wins, and between two equal ones the ignored one does.
        choices = [(rules_named([name]), False) for name in _names(selected)]
        choices += [(rules_named([name]), True) for name in _names(ignored)]
        for rules, is_ignored in sorted(choices, key=lambda choice: -len(choice[0])):
            left_out = left_out | rules if is_ignored else left_out - rules
        return cls(threshold, left_out)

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


def rules_named(lists: Iterable[str]) -> frozenset[str]:
    """Return the rules in these lists, each of which has rules, families or `all` between commas."""
    if not (names := _names(lists)):
        return frozenset()
    from ..rules.catalog import RULES

    groups = {id_: ("all", rule.family.value.lower()) for id_, rule in RULES.items()}
    found = ([id_ for id_ in RULES if name in groups[id_]] or [known_rule(name)] for name in names)
    return frozenset().union(*found)


def _names(lists: Iterable[str]) -> list[str]:
    return [name.strip().lower() for listed in lists for name in str(listed).split(",")]


def known_rule(rule: str) -> str:
    from ..rules.catalog import RULES  # a tenth of a second, which `env --quick` would feel

    return choose("rule", rule, RULES)
