"""Turns one target's events into its result."""

from collections.abc import Iterator, Sequence

from ...model.audit import (
    ComparedWithBreaks,
    ComparedWithReference,
    Examined,
    FakeRaised,
    Merged,
    Redrawn,
    ReferenceDiffered,
)
from ...model.events import (
    BackendRaised,
    BackendRan,
    Died,
    Differed,
    Entered,
    Event,
    InputsChosen,
    Printed,
    TargetLoaded,
    TargetPrinted,
    TargetRaised,
    Unchecked,
    adapted_kernels,
    each,
    last,
)
from ...model.kernels import Varied
from ...model.phrases import counted
from ...model.report import (
    BackendResult,
    Finding,
    Inputs,
    NotChecked,
    Outcome,
    Problem,
    Result,
    Scope,
    Severity,
    Status,
)
from ...model.request import CompileOptions, format_size
from ...rules import breaks, correctness, cost
from ...rules.breaks import data_dependent
from ...rules.catalog import RULES
from ...rules.compiling import backend_failure, export, recompile, shared_wrapper
from ...rules.correctness import causes, out_of_bounds_write, wrong_result
from ...rules.rule import Family
from ...settings.policy import Policy
from .problems import crashed_only_compiled, find_problem, how_it_died

_JUDGES = (breaks, shared_wrapper, recompile, backend_failure, correctness, cost, export)
_MUCH_OUTPUT = 2**20
_STAGES = {
    "eager": "Dynamo captures the graph, but replaying it fails",
    "aot_eager": "AOTAutograd cannot trace or run the captured graph",
    "inductor": "the generated code cannot be built or run",
}


def judge(
    target: str, events: Sequence[Event], options: CompileOptions, policy: Policy, faults: Sequence[Finding] = ()
) -> Result:
    """Return the target's result. `faults` are the environment's faults that caused the failure among the events."""
    chosen = last(events, InputsChosen)
    inputs = (
        Inputs(chosen.source, chosen.arguments, chosen.calls, chosen.guessed, chosen.no_grad, chosen.autocast)
        if chosen
        else None
    )
    stopped = find_problem(events)
    if stopped and stopped[0] is Outcome.CRASH and (overruns := policy.kept(out_of_bounds_write.blamed_for(events))):
        backends = _backends(events, options, (), unreached="the overrun crashed the process")
        return Result(
            target, policy.outcome(overruns), backends, overruns, inputs=inputs, notes=(_sentence(stopped[1]),)
        )
    if stopped and (last(events, TargetRaised) or not policy.kept(faults)):
        outcome, problem = stopped
        # Breaks say little about a target that does not run; those found before a hang still hold.
        findings = _findings(events) if outcome in (Outcome.TIMEOUT, Outcome.MEMORY, Outcome.INTERNAL_ERROR) else []
        backends = _backends(events, options, findings, unreached="the check stopped early")
        kept = policy.kept([*findings, *faults])
        return Result(target, outcome, backends, kept, inputs=inputs, problem=problem)

    findings = [finding for finding in _findings(events) if not (faults and finding.rule == backend_failure.RULE.id)]
    findings += faults
    backends = _backends(events, options, findings, unreached="an earlier stage failed")
    if not findings and any(backend.status is not Status.PASS for backend in backends.values()):
        problem = Problem("a backend was not run, and compilecheck cannot say why", "Please report this.")
        return Result(target, Outcome.INTERNAL_ERROR, backends, inputs=inputs, problem=problem)
    kept = tuple(causes.joined(policy.kept(findings), events))  # a cause that is ignored must not hide its symptom
    return Result(
        target,
        policy.outcome(kept),
        backends | export.as_backend(events),
        kept,
        tuple(dict.fromkeys(_not_checked(events, options, findings))),
        inputs,
        (*_notes(events), *policy.notes(findings)),
        probes=audited_ops(events, findings),
        adapted=adapted_kernels(events),
        output=next((printed.text for printed in each(events, TargetPrinted)), None),
    )


def _sentence(problem: Problem) -> str:
    return f"{problem.message[0].upper()}{problem.message[1:]}."


def _findings(events: Sequence[Event]) -> list[Finding]:
    findings = [finding for rules in _JUDGES for finding in rules.findings(events)]
    died, entered = last(events, Died), last(events, Entered)
    if died and entered and entered.backend and crashed_only_compiled(events):
        findings.append(backend_failure.for_crash(entered.backend, how_it_died(died), died.stack, events))
    return findings


def stops_capture(finding: Finding) -> bool:
    return RULES[finding.rule].family is Family.BREAKS or finding.rule == "needs-gpu"


def _backends(
    events: Sequence[Event], options: CompileOptions, findings: Sequence[Finding], unreached: str
) -> dict[str, BackendResult]:
    ran = {event.backend: event for event in each(events, BackendRan)}
    is_garbage = wrong_result.is_garbage(events)
    wrong = [event.backend for event in each(events, Differed) if not (is_garbage or event.may_be_deliberate)]
    wrong += [event.backend for event in events if isinstance(event, Merged | Redrawn)]
    faults = dict.fromkeys(wrong, "it runs, but the result is wrong")
    faults |= {
        event.backend: "it runs on the example, and raises on other values" for event in each(events, BackendRaised)
    }
    errors = (finding for finding in findings if finding.severity is Severity.ERROR)
    stoppers = [finding for finding in errors if RULES[finding.rule].family is not Family.CORRECTNESS]
    results = {}
    for backend in options.backends:
        if run := ran.get(backend):
            status, reason = Status.FAIL if backend in faults else Status.PASS, faults.get(backend)
            compared = run.compared and not is_garbage
            results[backend] = BackendResult(status, reason, run.seconds, run.graphs, run.backward, compared)
        elif stoppers:
            results[backend] = BackendResult(Status.FAIL, _implication(backend, stoppers[0]))
            stoppers, unreached = [], f"it builds on the stage that failed under {backend}"
        else:
            results[backend] = BackendResult(Status.SKIPPED, unreached)
    return results


def _implication(backend: str, finding: Finding) -> str:
    if finding.evidence:
        return "the environment cannot compile it"
    if stops_capture(finding):
        return "Dynamo cannot capture one graph, so no backend can compile it"
    return (
        _STAGES[backend] if finding.rule == backend_failure.RULE.id else "Dynamo stops compiling at the recompile limit"
    )


def _not_checked(events: Sequence[Event], options: CompileOptions, findings: Sequence[Finding]) -> Iterator[NotChecked]:
    if options.quick:
        yield NotChecked("kernels, new values and dangling pointers", "a quick check skips the audit", Scope.AUDIT)
    if any(map(stops_capture, findings)):
        what = (
            "recompiles, and results under inductor" if last(events, ComparedWithBreaks) else "results and recompiles"
        )
        yield NotChecked(what, "they need a graph without breaks")
    for event in each(events, Unchecked):
        yield NotChecked(event.what, event.reason, event.scope)


def _notes(events: Sequence[Event]) -> Iterator[str]:
    loaded, printed = last(events, TargetLoaded), last(events, Printed)
    if loaded and loaded.was_compiled:
        yield f"`{loaded.name}` is already wrapped by torch.compile; what it wraps was checked."
    if any(ran.needs_fullgraph for ran in each(events, BackendRan)):
        yield f"A size or a number in it depends on a tensor's values. {data_dependent.CAPTURING}"
    if printed and printed.total_bytes > _MUCH_OUTPUT:
        yield f"The target printed {format_size(printed.total_bytes)}B, which was cut."


def audited_ops(events: Sequence[Event], findings: Sequence[Finding]) -> dict[str, BackendResult]:
    examined, results = each(events, Examined), {}
    faults = [found for found in findings if found.severity is Severity.ERROR and found.rule != recompile.RULE.id]
    on_example = (raised for raised in each(events, FakeRaised) if raised.call.variation.kind is Varied.NOTHING)
    without_fake = {raised.call.op.name for raised in on_example}
    for op in dict.fromkeys(event.op for event in examined):
        varied = {run.variation for run in examined if run.op == op and run.variation.kind is not Varied.NOTHING}
        names = (op, op.removesuffix(".backward"))
        is_faulty = op in without_fake or any(finding.op in names for finding in faults)
        remark = "audited on the example" + f" and {counted(len(varied), 'variation')} of it" * bool(varied)
        results[op] = BackendResult(Status.FAIL if is_faulty else Status.PASS, remark)
    if compared := each(events, ComparedWithReference):
        status = Status.FAIL if last(events, ReferenceDiffered) else Status.PASS
        results[compared[0].reference] = BackendResult(
            status, f"compared with the target on {counted(len(compared), 'input')}"
        )
    return results
