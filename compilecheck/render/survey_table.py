"""Builds the table of a survey, with one row for each kernel, for every format."""

import dataclasses
from collections.abc import Iterator

from ..model.audit import KernelKind
from ..model.report import Finding, Report, Result, Scope, Severity, Status
from ..rules.catalog import RULES
from ..rules.rule import Family

HEADING = ("Kernel", "Compiles", "With adapt", "Audit", "Remedy")
_ANSWERS = {Status.PASS: "yes", Status.FAIL: "no", Status.SKIPPED: "not checked"}


def rows(report: Report) -> list[tuple[str, ...]]:
    """Return the cells of each row. What is between backticks is code."""
    assert report.survey
    package = report.survey.package
    return [
        (f"`{name}`", *_cells(result, package)) for name, result in zip(_names(report), report.results, strict=True)
    ]


def shown_in_full(report: Report, *, verbose: bool) -> Iterator[Result]:
    """Yield the results to show. Of a survey, those are what its table does not say already."""
    for result in report.results:
        if verbose or not result.kernel:
            yield result
            continue
        if result.kernel.with_adapt and result.kernel.with_adapt.status is Status.PASS:
            findings = tuple(finding for finding in result.findings if not _is_break(finding))
            result = dataclasses.replace(result, findings=findings, backends={}, adapted=())
        if (
            result.problem
            or is_unaudited(result)
            or any(finding.severity is not Severity.NOTE for finding in result.findings)
        ):
            yield result


def is_unaudited(result: Result) -> bool:
    """Return whether the kernel was checked without an audit, although the user has asked for one."""
    is_quick = any(gap.scope is Scope.AUDIT for gap in result.not_checked)
    return result.kernel is not None and result.kernel.audit is Status.SKIPPED and not (is_quick or result.problem)


def adapt_failure(result: Result) -> str | None:
    tried = result.kernel and result.kernel.with_adapt
    return tried.reason if tried and tried.status is not Status.PASS else None


def _names(report: Report) -> list[str]:
    """Return each kernel's name, with its module only where two have the same one."""
    names = [result.target.partition(":")[2] for result in report.results]
    return [
        name if names.count(name) == 1 else result.target for name, result in zip(names, report.results, strict=True)
    ]


def _cells(result: Result, package: str) -> tuple[str, ...]:
    assert result.kernel
    kernel, findings = result.kernel, [found for found in result.findings if found.severity is not Severity.NOTE]
    faults = [finding for finding in findings if RULES[finding.rule].family is Family.CORRECTNESS]
    faults.sort(key=lambda finding: finding.severity is not Severity.ERROR)
    others = [finding for finding in findings if finding not in faults]
    compiles = _ANSWERS[kernel.compiles] + (f": {_rules(others)}" if others and kernel.compiles is Status.FAIL else "")
    audit = _rules(faults) or {Status.PASS: "pass", Status.FAIL: "known", Status.SKIPPED: "not checked"}[kernel.audit]
    if audit == "pass" and kernel.kind is not KernelKind.FUNCTION and not kernel.with_gradients:
        audit = "pass, forward only"
    adapts = kernel.with_adapt is not None and kernel.with_adapt.status is Status.PASS
    if adapts:  # its results were compared, so only a fault in the kernel itself is left
        faults = [finding for finding in faults if finding.op]
    if result.problem:
        remedy = f"See its {result.outcome.value}."
    elif faults and (faults[0].severity is Severity.ERROR or not others):
        remedy = faults[0].advice
    else:
        remedy = "" if not others else f'`adapt("{package}")`' if adapts else others[0].advice
    return compiles, _ANSWERS[kernel.with_adapt.status] if kernel.with_adapt else "", audit, _first_sentence(remedy)


def _is_break(finding: Finding) -> bool:
    return RULES[finding.rule].family is Family.BREAKS


def _rules(findings: list[Finding]) -> str:
    names = (finding.rule + " (warning)" * (finding.severity is Severity.WARNING) for finding in findings)
    return ", ".join(dict.fromkeys(names))


def _first_sentence(text: str) -> str:
    first, stop, _ = text.partition(". ")
    return first + stop.strip()
