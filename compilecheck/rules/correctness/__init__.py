"""These rules report code that compiles and is silently wrong."""

import dataclasses
from collections.abc import Sequence

from ...model.audit import KernelKind
from ...model.events import Event, TargetLoaded, last
from ...model.report import Finding
from ..paths import location_in
from . import (
    assumes_contiguous,
    backward_mutation,
    dangling_pointer,
    fake_mismatch,
    index_overflow,
    missing_backward,
    out_of_bounds_read,
    out_of_bounds_write,
    reference_mismatch,
    scalar_type,
    undeclared_alias,
    undeclared_mutation,
    uninitialized_output,
    wrong_gradient,
    wrong_result,
    wrong_stream,
)
from .verdict import Verdict

_MODULES = (
    dangling_pointer, out_of_bounds_write, undeclared_mutation, undeclared_alias, fake_mismatch, assumes_contiguous,
    out_of_bounds_read, uninitialized_output, index_overflow, missing_backward, backward_mutation, wrong_gradient,
    wrong_stream, scalar_type, wrong_result, reference_mismatch,
)  # fmt: skip
"""Causes come before their symptoms."""
RULES = tuple(module.RULE for module in _MODULES)


def verdicts(events: Sequence[Event]) -> list[Verdict]:
    loaded = last(events, TargetLoaded)
    target = location_in((), loaded.definition if loaded else None)

    def located(verdict: Verdict) -> Verdict:
        """No line of the user's leads to a kernel if the target is itself a library's layer."""
        if verdict.finding.location or not verdict.op or verdict.op.kind is KernelKind.OP:
            return verdict
        return dataclasses.replace(verdict, finding=dataclasses.replace(verdict.finding, location=target))

    return [located(verdict) for module in _MODULES for verdict in module.verdicts(events)]


def findings(events: Sequence[Event]) -> list[Finding]:
    return [verdict.finding for verdict in verdicts(events)]
