"""Lists every rule by its id."""

from . import breaks, correctness, cost, environment
from .compiling import backend_failure, recompile, shared_wrapper
from .rule import Family, Rule

_DECLARED = (
    *(kind.rule for kind in breaks.KINDS),
    recompile.RULE,
    shared_wrapper.RULE,
    backend_failure.RULE,
    *correctness.RULES,
    *cost.RULES,
    *(fault.rule for fault in environment.FAULTS),
)
RULES: dict[str, Rule] = {rule.id: rule for rule in sorted(_DECLARED, key=lambda rule: list(Family).index(rule.family))}
