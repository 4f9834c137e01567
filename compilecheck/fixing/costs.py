"""Implements `fix --cost`, which removes `dispatch-overhead` on top of whatever else was fixed."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

import libcst as cst

from ..model.phrases import duration, joined
from ..model.report import Edit, Finding, Result
from ..rules.cost.dispatch_overhead import RULE
from .codegen.source import Source
from .context import FixContext, Step
from .proof import Proof, Prover, require_no_errors
from .reasons import Declined, Reason, left_as_it_is
from .search import Stage
from .strategies import registrations
from .workers import Diagnosis, DraftRunner


@dataclass(frozen=True)
class CostResult:
    found: tuple[Finding, ...] = ()
    left: tuple[Finding, ...] = ()
    proved: tuple[Stage, Proof] | None = None
    note: str | None = None


def cut_dispatch(runner: DraftRunner, original: Diagnosis, stage: Stage, *, plain: bool) -> CostResult:
    before = runner.bench(stage.diagnosis.draft)
    if not before.bench:
        return CostResult(note="It could not be timed, so no cost was looked for. `bench` says why.")
    if not (found := _overheads(before)):
        return CostResult(note="No op spends a noticeable share of the call in dispatch.")
    try:
        if plain:
            raise Declined(Reason.NEEDS_COMPILECHECK)
        step, ops = _switch(found, FixContext(stage.diagnosis, runner, plain=plain))
        after = runner.bench(step.draft)
        require_no_errors(after, ())
        if not after.bench or ops & {finding.op for finding in _overheads(after)}:
            raise Declined(Reason.NOT_REMOVED)
        steps = (*stage.steps, step)
        proof = Prover(runner, original).prove(step.draft, steps)
    except Declined as declined:
        return CostResult(found, tuple(left_as_it_is(finding, declined) for finding in found))
    # Times from two processes differ by more than most savings, so only the dispatch itself is compared.
    saved = duration(sum(finding.cost.seconds for finding in found if finding.cost and finding.cost.op in ops))
    proof = dataclasses.replace(
        proof, proved=(*proof.proved, f"`bench` no longer finds {saved} of dispatch in a call.")
    )
    left = tuple(left_as_it_is(finding, Declined(Reason.NOT_SWITCHABLE)) for finding in _overheads(after))
    return CostResult(found, left, (Stage(runner.trace(step.draft, runner.job.options), steps), proof))


def _overheads(result: Result) -> tuple[Finding, ...]:
    return tuple(finding for finding in result.findings if finding.rule == RULE.id)


def _switch(findings: tuple[Finding, ...], context: FixContext) -> tuple[Step, set[str]]:
    calls: dict[Source, list[cst.Call]] = defaultdict(list)
    ops = set()
    for finding in findings:
        if finding.fixable and finding.op and (found := registrations.registration_of(finding.op, finding, context)):
            calls[found[0]].append(found[1])
            ops.add(finding.op)
    if not ops:
        raise Declined(Reason.NOT_SWITCHABLE)
    draft = context.draft
    for source, of_source in calls.items():
        draft = registrations.switched(draft, source, of_source)
    names = joined([f"`{op}`" for op in sorted(ops)])
    return Step(draft, Edit(f"Registered {names} with `compilecheck.custom_op`.", (RULE.id,))), ops
