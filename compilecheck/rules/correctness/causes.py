"""Joins the audit's findings with the graph breaks and backend failures that they belong to."""

import dataclasses
from collections.abc import Sequence

from ...model.audit import FailsAlone
from ...model.events import BackendRaised, Event, each, last
from ...model.report import Finding, Severity
from ..compiling import backend_failure
from ..compiling.export import EXPORT
from . import (
    dangling_pointer,
    fake_mismatch,
    missing_backward,
    out_of_bounds_write,
    scalar_type,
    undeclared_alias,
    verdicts,
    wrong_result,
)
from .verdict import Verdict


def joined(findings: Sequence[Finding], events: Sequence[Event]) -> list[Finding]:
    if any(finding.rule == scalar_type.RULE.id for finding in findings):
        symptoms = (backend_failure.RULE.id, wrong_result.RULE.id)
        findings = [found for found in findings if not (found.rule in symptoms and found.backend == "inductor")]
    return _with_cause_for_failure([_beside_its_break(finding, findings) for finding in findings], events)


def _beside_its_break(finding: Finding, findings: Sequence[Finding]) -> Finding:
    """Give a dangling pointer the boundary of its function's graph break, since wrapping the launch fixes both."""
    if finding.rule != dangling_pointer.RULE.id or not (place := finding.location):
        return finding
    nearby = (other for other in findings if other.location and other.location.function == place.function)
    return dataclasses.replace(finding, boundary=next((other.boundary for other in nearby if other.boundary), None))


def _with_cause_for_failure(findings: Sequence[Finding], events: Sequence[Event]) -> list[Finding]:
    failure = next((finding for finding in findings if _is_failure_of_a_backend(finding)), None)
    causes = (verdict.finding for verdict in verdicts(events) if _explains(verdict, events)) if failure else ()
    if failure is None or (cause := next((found for found in causes if found in findings), None)) is None:
        return list(findings)
    why = "That is why" if last(events, FailsAlone) else "That is probably why"
    both = dataclasses.replace(
        cause,
        notes=(*cause.notes, f"{why} {failure.message}"),
        backend=failure.backend,
        torch_error=failure.torch_error,
    )
    return [both if finding == cause else finding for finding in findings if finding is not failure]


def _is_failure_of_a_backend(finding: Finding) -> bool:
    return finding.rule == backend_failure.RULE.id and finding.backend != EXPORT


def _explains(verdict: Verdict, events: Sequence[Event]) -> bool:
    if not (verdict.op and verdict.on_example and verdict.finding.severity is Severity.ERROR):
        return False
    rule = verdict.finding.rule
    if not last(events, BackendRaised):  # it crashed
        return rule in (out_of_bounds_write.RULE.id, fake_mismatch.RULE.id)
    if not (alone := each(events, FailsAlone)):  # a wrong fake shows only in the code that uses its result
        return rule == fake_mismatch.RULE.id
    is_at_fault = any(failed.op == verdict.op.name and not failed.declares_aliases for failed in alone)
    return is_at_fault and rule in (missing_backward.RULE.id, undeclared_alias.RULE.id)
