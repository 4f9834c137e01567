"""Searches a log for the signs of every rule."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from ..environment.facts import Environment
from ..environment.log import spots
from ..model.report import Finding, Severity
from .breaks import logged
from .compiling import recompile
from .environment import FAULTS
from .rule import Sign

ENVIRONMENT_SIGNS = tuple(sign for fault in FAULTS for sign in fault.signs)
SIGNS = (*ENVIRONMENT_SIGNS, *logged.SIGNS, *recompile.SIGNS)
ENVIRONMENT_RULES = frozenset(fault.rule.id for fault in FAULTS)
MOST_FINDINGS = 200
_ENOUGH_OF_ONE_SIGN = 50
"""Each rank prints the same error, and reading it again and again shows nothing new."""
_FOLLOWS_FROM = {fault.rule.id: set(fault.follows_from) for fault in FAULTS}


def findings(
    chunks: Iterable[str], environment: Environment, signs: Sequence[Sign] = SIGNS
) -> list[tuple[int, Finding]]:
    """Return one finding for each cause, with the number of the line that shows it."""
    by_cue: dict[str, list[Sign]] = defaultdict(list)
    for sign in signs:
        by_cue[sign.cue].append(sign)
    found: dict[tuple[str, object], tuple[int, Finding]] = {}
    matches: Counter[Sign] = Counter()
    for cue, spot in spots(chunks, by_cue):
        for sign in tuple(by_cue[cue]):
            finding = sign.read(spot, environment)
            if finding is None:
                continue
            key, is_environments = _identity(finding), finding.rule in ENVIRONMENT_RULES
            is_new = key not in found and (len(found) < MOST_FINDINGS or is_environments)
            if is_new or (key in found and not found[key][1].severity.reaches(finding.severity)):
                found[key] = spot.number, finding
            matches[sign] += 1
            if is_environments and matches[sign] == _ENOUGH_OF_ONE_SIGN:
                by_cue[cue].remove(sign)
        if not by_cue[cue]:
            del by_cue[cue]
    everything = [finding for _, finding in found.values()]
    return [(number, finding) for number, finding in found.values() if not _is_redundant(finding, everything)]


def _identity(finding: Finding) -> tuple[str, object]:
    if finding.rule == "extension-abi":
        return finding.rule, finding.message.lower()
    if finding.rule in ENVIRONMENT_RULES:
        return finding.rule, None if finding.rule.startswith("triton-") else finding.remedy
    return finding.rule, (finding.location.file, finding.location.line) if finding.location else finding.message.lower()


def _is_redundant(finding: Finding, everything: Sequence[Finding]) -> bool:
    others = [other for other in everything if other is not finding]
    if finding.rule in ENVIRONMENT_RULES:
        return any(other.rule in _FOLLOWS_FROM[finding.rule] for other in others)
    is_recompile = finding.rule == recompile.RULE.id
    alike = [
        other
        for other in others
        if other.rule not in ENVIRONMENT_RULES and (other.rule == recompile.RULE.id) == is_recompile
    ]
    if finding.location is None:  # torch often says it twice, once without a stack
        return any(
            other.location and (other.rule == finding.rule or finding.severity is Severity.WARNING) for other in alike
        )
    return finding.rule == "other-break" and any(other.location == finding.location for other in alike)
