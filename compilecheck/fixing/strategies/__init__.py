"""Holds the kinds of edit that `fix` makes. A rule declares which of them apply to its findings."""

from collections.abc import Callable, Iterator

from ...commands.results.fixable import is_wrapped
from ...model.report import Finding
from ...rules.catalog import RULES
from ...rules.rule import Family, Strategy
from ..context import Cause, FixContext, Step
from . import (
    adapting,
    addresses,
    disabling,
    effects,
    fakes,
    hoisting,
    layouts,
    locks,
    mutations,
    own_code,
    signatures,
    wrapping,
)

_PROPOSERS: dict[Strategy, Callable[[Cause, FixContext], Iterator[Step]]] = {
    Strategy.ADAPT: adapting.propose,
    Strategy.HOIST: hoisting.propose,
    Strategy.ALWAYS_COPY: addresses.propose,
    Strategy.DEFER_LOCK: locks.propose,
    Strategy.WRAP: wrapping.propose,
    Strategy.SKIP_EFFECT: effects.propose,
    Strategy.REMOVE_DISABLE: disabling.propose,
    Strategy.OWN_CODE: own_code.propose,
    Strategy.DECLARE_WRITES: mutations.propose,
    Strategy.MAKE_CONTIGUOUS: layouts.propose,
    Strategy.ADD_DEFAULTS: signatures.propose_defaults,
    Strategy.WRITE_FAKE: fakes.propose,
    Strategy.MAKE_SYMBOLIC: signatures.propose_symbolic,
}


def strategies_for(finding: Finding) -> tuple[Strategy, ...]:
    rule = RULES[finding.rule]
    own = rule.strategies or rule.fallbacks
    if finding.adapt:
        return Strategy.ADAPT, *own
    return (*own, Strategy.ADAPT) if rule.family is Family.BREAKS else own


def urgency(finding: Finding) -> int:
    """Return a key to sort findings by. Launches go first, since whatever lies beneath one goes away with it."""
    if finding.adapt or (finding.rule in ("native-call", "ctypes") and is_wrapped(finding)):
        return 0
    # A break of an unknown kind may go away with any launch, so it waits for those.
    return max(strategies_for(finding)[0].value, Strategy.WRAP.value * bool(RULES[finding.rule].fallbacks))


def proposals(cause: Cause, context: FixContext) -> Iterator[Step]:
    for strategy in _in_order(cause, context):
        with context.attempt():
            yield from _PROPOSERS[strategy](cause, context)


def _in_order(cause: Cause, context: FixContext) -> list[Strategy]:
    # Without a GPU, Triton's interpreter breaks the graph itself, so hoisting the build alone could not be proved.
    beside = (other for other in context.causes if other.finding.rule == "needs-gpu" and other.places)
    is_interpreted = any(other.places[-1].statement is place.statement for other in beside for place in cause.places)
    can_be_hoisted = Strategy.HOIST in RULES[cause.finding.rule].strategies and not cause.finding.adapt
    wraps_first = can_be_hoisted and (is_wrapped(cause.finding) or is_interpreted)
    return sorted(strategies_for(cause.finding), key=lambda strategy: not (wraps_first and strategy is Strategy.WRAP))
