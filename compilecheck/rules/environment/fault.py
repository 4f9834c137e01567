"""Defines the parts of a rule about the environment."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ...environment.facts import Environment
from ...model.report import Finding, Severity
from ..rule import Rule, Sign


class Remedy(NamedTuple):
    advice: str
    command: str | None = None


def _nothing(environment: Environment) -> Iterable[Finding]:
    return ()


@dataclass(frozen=True)
class Fault:
    rule: Rule
    inspect: Callable[[Environment], Iterable[Finding]] = _nothing
    """Finds the fault in the facts about an environment."""
    signs: tuple[Sign, ...] = ()
    """These find the fault in a log, or in the error of a probe or a backend."""
    follows_from: tuple[str, ...] = ()
    """The faults of these rules cause the same errors, so they are reported instead."""


def found(rule: Rule, message: str, remedy: Remedy, *evidence: str, severity: Severity | None = None) -> Finding:
    whole = "\n".join(filter(None, remedy))
    return Finding(rule.id, severity or rule.severity, message, whole, evidence=evidence, command=remedy.command)


def sign(
    rule: Rule,
    cue: str,
    pattern: str,
    says: str,
    remedy: Callable[[Environment], Remedy],
    *within: str,
    raised_in: tuple[str, ...] = (),
) -> Sign:
    """Return a `Sign` with a fixed message, `says`, in which `{0}` stands for the pattern's first group."""
    return Sign(
        cue,
        pattern,
        lambda match, _, known: found(rule, says.format(*match.groups()), remedy(known)),
        within,
        raised_in,
    )


def error_if(condition: bool, otherwise: Severity = Severity.WARNING) -> Severity:
    return Severity.ERROR if condition else otherwise
