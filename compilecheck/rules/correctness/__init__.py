"""These rules report code that compiles and is silently wrong."""

from collections.abc import Sequence

from ...model.events import Event
from ...model.report import Finding
from . import (
    assumes_contiguous,
    dangling_pointer,
    fake_mismatch,
    missing_backward,
    out_of_bounds_write,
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
    uninitialized_output, missing_backward, wrong_gradient, wrong_stream, scalar_type, wrong_result,
)  # fmt: skip
"""Causes come before their symptoms."""
RULES = tuple(module.RULE for module in _MODULES)


def verdicts(events: Sequence[Event]) -> list[Verdict]:
    return [verdict for module in _MODULES for verdict in module.verdicts(events)]


def findings(events: Sequence[Event]) -> list[Finding]:
    return [verdict.finding for verdict in verdicts(events)]
