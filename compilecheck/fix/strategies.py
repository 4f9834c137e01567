"""Which finding to take next, and which kinds of change to try for it."""

from collections.abc import Callable, Iterator

from ..engine.fixable import LAUNCH_OR_SET_UP, is_wrapped
from ..model.report import Finding
from .mends import addresses, disabling, effects, fakes, hoisting, layouts, locks, mutations, own_code, wrapping
from .scene import Cause, Scene, Step

Mend = Callable[[Cause, Scene], Iterator[Step]]

_BY_RULE: dict[str, tuple[Mend, ...]] = {
    "data-pointer": (addresses.propose, wrapping.propose),
    "lock": (locks.propose, hoisting.propose, wrapping.propose),
    "other-break": (hoisting.propose, wrapping.propose),
    "side-effect": (effects.propose,),
    "compiler-disable": (disabling.propose,),
    "shared-wrapper": (own_code.propose,),
    "undeclared-mutation": (mutations.propose,),
    "assumes-contiguous": (layouts.propose,),
    "missing-fake": (fakes.propose,),
    "data-dependent": (fakes.propose,),  # if it is an op's fake that reads the data
    "fake-mismatch": (fakes.propose,),
}
"""In the order in which they are taken, after launches and other set-up. A layout changes what the fake must say."""


def is_mendable(finding: Finding) -> bool:
    return finding.rule in _BY_RULE or finding.rule in LAUNCH_OR_SET_UP


def urgency(finding: Finding) -> int:
    """Launches go first, since whatever lies beneath one goes away with it."""
    if finding.rule in ("native-call", "ctypes") and is_wrapped(finding):
        return -2
    return list(_BY_RULE).index(finding.rule) if finding.rule in _BY_RULE else -1


def proposals(cause: Cause, scene: Scene) -> Iterator[Step]:
    for mend in _mends(cause, scene):
        with scene.attempt():
            yield from mend(cause, scene)


def _mends(cause: Cause, scene: Scene) -> tuple[Mend, ...]:
    finding = cause.finding
    mends = _BY_RULE.get(finding.rule, (hoisting.propose, wrapping.propose))
    # Without a GPU, Triton's interpreter breaks the graph itself, so hoisting the build alone could not be proved.
    beside = (one for one in scene.causes if one.finding.rule == "needs-gpu" and one.places)
    is_interpreted = any(one.places[-1].statement is place.statement for one in beside for place in cause.places)
    if finding.rule in LAUNCH_OR_SET_UP and finding.rule != "data-pointer" and (is_wrapped(finding) or is_interpreted):
        return wrapping.propose, *(mend for mend in mends if mend is not wrapping.propose)
    return mends
