"""These rules report code that compiles and is correct, but is slower than it need be."""

from collections.abc import Sequence

from ...model.events import Event
from ...model.report import Finding
from . import cudagraphs_skipped, dispatch_overhead, extra_copy, hidden_torch_ops, overdeclared_mutation
from .budget import Budget

_MODULES = (dispatch_overhead, extra_copy, overdeclared_mutation, hidden_torch_ops, cudagraphs_skipped)
RULES = tuple(module.RULE for module in _MODULES)


def findings(events: Sequence[Event]) -> list[Finding]:
    """Return the findings of every cost rule, the costliest first."""
    if not (budget := Budget.of(events)):
        return []
    found = (finding for module in _MODULES for finding in module.findings(events, budget))
    return sorted(found, key=lambda finding: -finding.cost.seconds if finding.cost else 0)
