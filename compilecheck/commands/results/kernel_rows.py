"""Turns the results of a survey's recorded functions into one result for each kernel."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ...model.audit import KernelKind
from ...model.recorded import Header, Kernel
from ...model.report import (
    BackendResult,
    Finding,
    NotChecked,
    Outcome,
    Problem,
    Result,
    Scope,
    Severity,
    Status,
    SurveyedKernel,
)
from ...rules.catalog import RULES
from ...rules.compiling import recompile
from ...rules.rule import Family
from ...settings.policy import Policy
from .judge import stops_capture


@dataclass(frozen=True)
class CheckedKind:
    """Holds the results for recorded calls of one kind, which all reach the same kernels."""

    header: Header
    plain: Result
    adapted: Result | None = None


@dataclass(frozen=True)
class Checked:
    """Holds the results for one recorded function, one for each kind of call."""

    function: str
    kinds: tuple[CheckedKind, ...]

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(kernel for kind in self.kinds for kernel in kind.header.kernels))

    @property
    def plain(self) -> list[Result]:
        return [kind.plain for kind in self.kinds]

    @property
    def adapted(self) -> list[Result]:
        return [kind.adapted for kind in self.kinds if kind.adapted]

    def only_for(self, kernel: Kernel) -> "Checked":
        return Checked(self.function, tuple(kind for kind in self.kinds if kernel in kind.header.kernels))


def unchecked_row(kernel: Kernel, problem: Problem) -> Result:
    return Result(kernel.target, Outcome.TARGET_ERROR, problem=problem, kernel=SurveyedKernel(kernel.kind))


def row(kernel: Kernel, own: Checked, everything: Iterable[Checked], policy: Policy) -> Result:
    """Return the kernel's result. What the audit found in it through another function counts too."""
    own = own.only_for(kernel)
    results = sorted(own.plain, key=lambda result: result.problem is not None)
    findings = [finding for finding in _findings(own) if kernel in _owners(finding, own.kernels)]
    for other in sorted(everything, key=lambda checked: checked.function):
        findings += (found for found in _findings(other) if found.op and _owners(found, other.kernels) == [kernel])
    kept = _each_cause_once(findings)
    problems = [result for result in results if result.problem]
    runs = [
        (name, run) for result in reversed(results) for name, run in result.probes.items() if _is_part(name, kernel)
    ]
    probes = dict(sorted(runs, key=lambda pair: pair[1].status is Status.FAIL))
    compiles = _compiles(results, kept)
    is_faulty = any(map(_is_fault, kept)) or any(run.status is Status.FAIL for run in probes.values())
    audit = Status.FAIL if is_faulty else Status.PASS if probes else Status.SKIPPED
    with_gradients = any(kind.header.needs_gradients for kind in own.kinds)
    return dataclasses.replace(
        results[0],
        target=kernel.target,
        outcome=problems[0].outcome if problems else policy.outcome(kept),
        problem=problems[0].problem if problems else None,
        findings=kept,
        probes=probes,
        not_checked=tuple(dict.fromkeys(_gaps(kernel, own, audit, with_gradients))),
        notes=tuple(dict.fromkeys(note for result in results for note in result.notes)),
        adapted=tuple(dict.fromkeys(entry for result in (*results, *own.adapted) for entry in result.adapted)),
        kernel=SurveyedKernel(kernel.kind, own.function, compiles, _with_adapt(own.adapted), audit, with_gradients),
    )


def _findings(checked: Checked) -> Iterator[Finding]:
    """Yield the findings. The calls come from different tests, so it is no fault that they take several graphs."""
    findings = (finding for result in checked.plain for finding in result.findings)
    return (found for found in findings if found.rule != recompile.RULE.id or found.severity is Severity.ERROR)


def _owners(finding: Finding, kernels: Sequence[Kernel]) -> list[Kernel]:
    """Return the kernel that the finding is about or, if it lies in the code around them, all of the kernels."""
    places = (*finding.call_path, *filter(None, [finding.location]))
    names = (finding.op or "", *(place.function for place in reversed(places)))
    return next(([kernel] for name in names for kernel in kernels if _is_part(name, kernel)), list(kernels))


def _is_part(name: str, kernel: Kernel) -> bool:
    """Return whether it names the kernel, one of its passes or one of its overloads."""
    return f"{name}.".replace("<locals>.", "").startswith(f"{kernel.name}.".replace("<locals>.", ""))


def _each_cause_once(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    causes: dict[object, Finding] = {}
    for finding in findings:
        key = finding.rule, finding.op, finding.location or finding.message
        if key not in causes or not causes[key].severity.reaches(finding.severity):
            causes[key] = finding
    return tuple(causes.values())


def _is_fault(finding: Finding) -> bool:
    return RULES[finding.rule].family is Family.CORRECTNESS and finding.severity is Severity.ERROR


def _compiles(results: Sequence[Result], findings: Sequence[Finding]) -> Status:
    statuses = {run.status for result in results for run in result.backends.values()}
    if statuses == {Status.PASS} and not any(result.problem for result in results):
        return Status.PASS
    is_anothers = any(stops_capture(found) for result in results for found in result.findings)
    is_own = any(map(stops_capture, findings)) or (Status.FAIL in statuses and not is_anothers)
    return Status.FAIL if is_own else Status.SKIPPED


def _with_adapt(results: Sequence[Result]) -> BackendResult | None:
    for result in results:
        errors = [finding for finding in result.findings if finding.severity is Severity.ERROR]
        if result.problem:
            return BackendResult(Status.SKIPPED, result.problem.message)
        if errors:
            return BackendResult(
                Status.FAIL, ". ".join(text.removesuffix(".") for text in (errors[0].message, *errors[0].notes[:1]))
            )
        if failed := next((run for run in result.backends.values() if run.status is not Status.PASS), None):
            return failed
    return list(results[0].backends.values())[-1] if results else None


def _gaps(kernel: Kernel, checked: Checked, audit: Status, with_gradients: bool) -> Iterator[NotChecked]:
    yield from (gaps := [gap for result in checked.plain for gap in result.not_checked])
    is_explained = any(result.problem for result in checked.plain) or any(gap.scope is Scope.AUDIT for gap in gaps)
    if audit is Status.SKIPPED and not is_explained:
        yield NotChecked(f"`{kernel.name}`", "the audit saw no call of it that it could make again on copies")
    if kernel.kind is not KernelKind.FUNCTION and not with_gradients:
        yield NotChecked("its backward", "no recorded call needs gradients")
