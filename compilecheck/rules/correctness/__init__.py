"""These rules report code that compiles and is silently wrong."""

from collections.abc import Sequence

from ...model.events import Event
from ...model.report import Finding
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
    return [verdict for module in _MODULES for verdict in module.verdicts(events)]


def findings(events: Sequence[Event]) -> list[Finding]:
    return [verdict.finding for verdict in verdicts(events)]
