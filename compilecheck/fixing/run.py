"""Runs `fix` on a job, and builds its report."""

import dataclasses
import os
import tempfile
import traceback
from collections.abc import Callable

from ..commands.results.fixable import Project
from ..commands.results.problems import internal_error
from ..commands.trace import Tracer, tracer_for
from ..model.code import is_inside
from ..model.errors import UsageError
from ..model.events import Failure, OperationsCounted, last
from ..model.fixing import ModulesListed
from ..model.report import Finding, Fix, Outcome, Problem, Report, Result
from ..model.request import Job, Limits
from ..settings.policy import Policy
from .costs import CostResult, cut_dispatch
from .draft import Draft, require_writable
from .proof import Proof, key_of
from .reasons import left_as_it_is
from .search import Search, Stage, identity
from .workers import Diagnosis, DraftRunner, WorkerFailed

_LARGE = 200
"""A target that runs more of torch's operations than this is compiled under all the backends only once."""


def fix(
    job: Job,
    python: str | None,
    limits: Limits,
    policy: Policy,
    announce: Callable[[str], None],
    *,
    write: bool,
    plain: bool,
    cost: bool = False,
) -> Report:
    with tracer_for([job], python, limits, policy, lambda job, entered: None, is_timed=cost) as tracer:
        result = fix_with(tracer, tracer.with_calls_that_replay(job), announce, write=write, plain=plain, cost=cost)
    return Report("fix", tracer.environment, (result,))


def fix_with(
    tracer: Tracer, job: Job, announce: Callable[[str], None], *, write: bool, plain: bool, cost: bool = False
) -> Result:
    job = dataclasses.replace(job, options=dataclasses.replace(job.options, ops_only=True))
    with tempfile.TemporaryDirectory(prefix="compilecheck-", ignore_cleanup_errors=True) as folder:
        runner = DraftRunner(tracer, job, folder, announce)
        announce("tracing")
        try:
            original = runner.trace(Draft(), job.options)
            if original.result.problem:
                return original.result
            if write:
                _require_writable(original)
            counted = last(original.events, OperationsCounted)
            runner.job = dataclasses.replace(job, is_large=counted is not None and counted.count > _LARGE)
            return _fixed(runner, original, write, plain, cost)
        except (UsageError, OSError):
            raise
        except WorkerFailed as failed:
            failure = failed.failure
        except Exception as error:  # a bug in `fix` becomes an internal-error result, not a verdict on the target
            failure = Failure(type(error).__name__, str(error), traceback=traceback.format_exc())
        return Result(job.target, Outcome.INTERNAL_ERROR, problem=internal_error("fixing the target", failure))


def _require_writable(original: Diagnosis) -> None:
    project = Project(original.events)
    for finding in original.result.findings:
        for place in project.lines_to(finding)[-1:] if finding.fixable else ():
            require_writable(project.path_of(place.file))


def _fixed(runner: DraftRunner, original: Diagnosis, write: bool, plain: bool, cost: bool) -> Result:
    listed_modules, notes = last(original.events, ModulesListed), []
    if listed_modules and not listed_modules.has_compilecheck and not plain:
        plain, notes = True, ["The target's interpreter has no compilecheck, so the change uses only torch."]
    search = Search(runner, original, plain=plain)
    found, stopped = _searched(search)
    latest = found[0] if found else Stage(original)
    costs = cut_dispatch(runner, original, latest, plain=plain) if cost and not stopped else CostResult()
    found, about_cost = costs.proved or found, (costs.note,) if costs.note else ()

    def explained(finding: Finding) -> Finding:
        return left_as_it_is(finding, search.reasons.get(identity(finding)))

    if found is None:
        remaining = (*map(explained, original.result.findings), *costs.left)
        unchanged = Fix(complete=original.result.outcome is Outcome.PASS, plain_torch=plain, remaining=remaining)
        return dataclasses.replace(
            original.result, findings=remaining, notes=(*original.result.notes, *about_cost), fix=unchanged
        )

    stage, proof = found
    draft, remaining = stage.diagnosis.draft, (*map(explained, proof.final.findings), *costs.left)
    notes += about_cost
    if any(
        b"compilecheck" in new and b"compilecheck" not in draft.originals[path] for path, new in draft.edited.items()
    ):
        notes.append(
            "The changed code imports compilecheck, which it then needs wherever it runs. See `--plain-torch`."
        )
    names = {path: _shown(path, runner.job.start) for path in draft.edited}
    if write:
        draft.write()
    made = Fix(
        draft.diff(names),
        tuple(sorted(names.values())),
        write,
        proof.final.outcome is Outcome.PASS,
        plain,
        tuple(step.edit for step in stage.steps),
        proof.proved,
        proof.not_proved,
        remaining,
    )
    if stopped:
        made = dataclasses.replace(made, complete=False)
        return dataclasses.replace(proof.final, outcome=stopped[0], problem=stopped[1], findings=remaining, fix=made)
    if write:
        return dataclasses.replace(proof.final, findings=remaining, notes=(*proof.final.notes, *notes), fix=made)
    left = set(map(key_of, remaining))
    before = (*original.result.findings, *costs.found)
    findings = tuple(dataclasses.replace(finding, fixable=key_of(finding) not in left) for finding in before)
    return dataclasses.replace(
        original.result, outcome=Outcome.FINDINGS, findings=findings, notes=(*original.result.notes, *notes), fix=made
    )


def _searched(search: Search) -> tuple[tuple[Stage, Proof] | None, tuple[Outcome, Problem] | None]:
    """Return what the search finds or, if it is stopped, the edits that it has proved so far and why it stopped."""
    try:
        return search.run(), None
    except (KeyboardInterrupt, WorkerFailed) as stop:
        if not (found := search.so_far()):
            raise
        if isinstance(stop, WorkerFailed):
            return found, (Outcome.INTERNAL_ERROR, internal_error("fixing the target", stop.failure))
        return found, (Outcome.TARGET_ERROR, Problem("`fix` was interrupted", "Run it again to go on from here."))


def _shown(path: str, start: str) -> str:
    start = os.path.realpath(start)
    return os.path.relpath(path, start) if is_inside(path, start) else path
