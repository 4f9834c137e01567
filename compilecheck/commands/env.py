"""Judges an environment without running it, from a pasted listing or from its files."""

import os
from collections.abc import Iterable, Iterator, Sequence

from ..environment.described import described_in
from ..environment.facts import Environment
from ..environment.local import examine
from ..model.report import BackendResult, Finding, NotChecked, Outcome, Problem, Report, Result, Severity
from ..rules.environment import inspect
from ..settings.policy import Policy
from .results import overview

TURN_COMPILING_OFF = ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE", "TORCHDYNAMO_SUPPRESS_ERRORS", "TRITON_INTERPRET")


def judge_listing(chunks: Iterable[str], name: str, policy: Policy) -> Report:
    environment = described_in("".join(chunks), name)
    gap = NotChecked("files, tools and real compiles", "a listing has only versions; run `compilecheck env` there")
    return report_on(name, environment, inspect(environment), policy, [gap])


def judge_files(python: str, policy: Policy) -> Report:
    environment = examine(python)
    gap = NotChecked("real compiles and imports", "--quick runs none")
    return report_on(python, environment, inspect(environment), policy, [gap])


def report_on(
    target: str,
    environment: Environment,
    findings: Sequence[Finding],
    policy: Policy,
    gaps: Iterable[NotChecked],
    probes: dict[str, BackendResult] | None = None,
    notes: Iterable[str] = (),
    stopped: tuple[Outcome, Problem] | None = None,
) -> Report:
    kept = policy.kept(sorted(findings, key=lambda finding: list(Severity).index(finding.severity)))
    outcome, problem = stopped or (policy.outcome(kept), None)
    if environment.torch is None:
        remedy = "Install it, or choose another interpreter with --python."
        outcome, problem = Outcome.TARGET_ERROR, Problem(f"torch is not installed for {target}", remedy)
    result = Result(
        target,
        outcome,
        findings=kept,
        not_checked=(*overview.unknowns(environment), *gaps),
        notes=(*notes, *(_switches() if environment.is_local else ()), *policy.notes(findings)),
        problem=problem,
        facts=overview.facts(environment),
        probes=probes or {},
    )
    return Report("env", overview.versions(environment), (result,))


def _switches() -> Iterator[str]:
    for name in TURN_COMPILING_OFF:
        if os.environ.get(name) == "1":
            yield f"{name}=1 is set, so your own code may run uncompiled. This verdict is for when it is not."
