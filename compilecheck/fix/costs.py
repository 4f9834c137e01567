"""`fix --cost`: the remedy for `dispatch-overhead`, on top of whatever else was mended."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

import libcst as cst

from ..model.phrases import duration, joined
from ..model.report import Edit, Finding, Result
from ..rules.cost.dispatch_overhead import RULE
from .declined import Declined, Reason, left_as_it_is
from .lab import Diagnosis, Lab
from .mends import wrappers
from .proof import Proof, Prover, require_no_errors
from .scene import Scene, Step
from .search import Stage
from .syntax.source import Source


@dataclass(frozen=True)
class Saving:
    found: tuple[Finding, ...] = ()
    left: tuple[Finding, ...] = ()
    proved: tuple[Stage, Proof] | None = None
    note: str | None = None


def cut_dispatch(lab: Lab, original: Diagnosis, stage: Stage, *, plain: bool) -> Saving:
    before = lab.bench(stage.diagnosis.draft)
    if not before.bench:
        return Saving(note="It could not be timed, so no cost was looked for. `bench` says why.")
    if not (found := _overheads(before)):
        return Saving(note="No op spends a noticeable share of the call in dispatch.")
    try:
        if plain:
            raise Declined(Reason.NEEDS_COMPILECHECK)
        step, ops = _switch(found, Scene(stage.diagnosis, lab, plain=plain))
        after = lab.bench(step.draft)
        require_no_errors(after, ())
        if not after.bench or ops & {one.op for one in _overheads(after)}:
            raise Declined(Reason.NOT_REMOVED)
        steps = (*stage.steps, step)
        proof = Prover(lab, original).prove(step.draft, steps)
    except Declined as declined:
        return Saving(found, tuple(left_as_it_is(one, declined) for one in found))
    # Times from two processes differ by more than most savings, so only the dispatch itself is compared.
    saved = duration(sum(one.cost.seconds for one in found if one.cost and one.cost.op in ops))
    proof = dataclasses.replace(
        proof, proved=(*proof.proved, f"`bench` no longer finds {saved} of dispatch in a call.")
    )
    left = tuple(left_as_it_is(one, Declined(Reason.NOT_SWITCHABLE)) for one in _overheads(after))
    return Saving(found, left, (Stage(lab.trace(step.draft, lab.job.options), steps), proof))


def _overheads(result: Result) -> tuple[Finding, ...]:
    return tuple(finding for finding in result.findings if finding.rule == RULE.id)


def _switch(findings: tuple[Finding, ...], scene: Scene) -> tuple[Step, set[str]]:
    calls: dict[Source, list[cst.Call]] = defaultdict(list)
    ops = set()
    for finding in findings:
        if finding.fixable and finding.op and (found := wrappers.registration_of(finding.op, finding, scene)):
            calls[found[0]].append(found[1])
            ops.add(finding.op)
    if not ops:
        raise Declined(Reason.NOT_SWITCHABLE)
    draft = scene.draft
    for source, of_source in calls.items():
        draft = wrappers.switched(draft, source, of_source)
    names = joined([f"`{op}`" for op in sorted(ops)])
    return Step(draft, Edit(f"Registered {names} with `compilecheck.custom_op`.", (RULE.id,))), ops
