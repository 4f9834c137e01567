"""Proves that a draft behaves as the original code does."""

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..model.events import BreakSeen, Event, each
from ..model.fixing import Launched, Recorded, Replayed
from ..model.kernels import Varied
from ..model.phrases import counted, joined
from ..model.report import Finding, NotChecked, Result, Severity, Status
from ..model.request import RecordTask, ReplayTask, TraceRecordedTask
from ..rules.catalog import RULES
from ..rules.rule import Family
from .context import Step
from .draft import Draft
from .reasons import Declined, Reason
from .workers import Diagnosis, DraftRunner

PRIOR_FAULTS = (
    "out-of-bounds-write",
    "out-of-bounds-read",
    "backward-mutation",
    "uninitialized-output",
    "wrong-stream",
    "wrong-gradient",
    "assumes-contiguous",
)
"""These rules find faults that a kernel already had, but that the audit can see only once it is an op."""
_MOST_SHAPES_COMPILED = 2
_NOUNS = {Varied.SHAPE: "other shape", Varied.LAYOUT: "other layout", Varied.SETTING: "flipped flag"}
Key = tuple[str, str, str]


def key_of(finding: Finding) -> Key:
    """Return a key for the finding that stays the same when lines move."""
    place = finding.location
    return finding.rule, place.file if place else "", place.function if place else ""


def count_findings(result: Result) -> Counter[Key]:
    return Counter(key_of(finding) for finding in result.findings if finding.severity is not Severity.NOTE)


def new_errors(before: Result, after: Result) -> list[Finding]:
    new = count_findings(after) - count_findings(before)
    errors = (finding for finding in after.findings if finding.severity is Severity.ERROR)
    return [finding for finding in errors if key_of(finding) in new and finding.rule not in PRIOR_FAULTS]


def compiles(result: Result) -> bool:
    return all(backend.status is Status.PASS for backend in result.backends.values())


def require_no_errors(result: Result, errors: Sequence[Finding]) -> None:
    """Decline an edit with which the target cannot be checked, or has these errors."""
    if result.problem:
        raise Declined(Reason.DOES_NOT_RUN, problem=result.problem.message)
    for error in errors:
        if RULES[error.rule].family is Family.ENVIRONMENT:
            raise Declined(Reason.BROKEN_ENVIRONMENT, fault=error.message)
        raise Declined(Reason.NEW_FINDING, rule=error.rule, message=error.message, op=error.op)


@dataclass(frozen=True)
class Proof:
    final: Result
    proved: tuple[str, ...]
    not_proved: tuple[NotChecked, ...]


class Prover:
    def __init__(self, runner: DraftRunner, original: Diagnosis) -> None:
        self._runner, self._original = runner, original
        self._folder = os.path.join(runner.folder, "original")

    @functools.cached_property
    def _recorded(self) -> list[Recorded]:
        self._runner.announce("recording what the original does")
        os.makedirs(self._folder, exist_ok=True)
        return each(self._runner.run_task(self._original.draft, RecordTask(self._folder)), Recorded)

    def require_same_results(self, draft: Draft, steps: Sequence[Step], *, compiled: bool) -> list[Launched]:
        """Compare with the original: uncompiled on every recorded call and, if `compiled`, cold on the example."""
        if not any(call.trial == 1 and not call.is_undefined for call in self._recorded):
            raise Declined(Reason.NOT_REPRODUCIBLE)
        self._replay(draft, compiled=False)
        events = self._replay(draft, compiled=True) if compiled else []
        launches = [launch for launch in each(events, Launched) if any(step.op == launch.op for step in steps)]
        if dropped := next((launch for launch in launches if not launch.compiled), None):
            raise Declined(Reason.CALL_DROPPED, op=dropped.op)
        return launches

    def _replay(self, draft: Draft, *, compiled: bool) -> list[Event]:
        how = "compiled with the change" if compiled else "with the change"
        recorded = {call.trial: call for call in self._recorded}
        events = self._runner.run_task(draft, ReplayTask(self._folder, tuple(recorded), compiled))
        if failed := next((replay for replay in each(events, Replayed) if replay.difference), None):
            raise Declined(
                Reason.RESULTS_DIFFER,
                how=how,
                call=recorded[failed.trial].description or "the example",
                difference=failed.difference,
            )
        return events

    def prove(self, draft: Draft, steps: Sequence[Step]) -> Proof:
        options = self._runner.job.options
        self._runner.announce("proving the change")
        final = self._runner.trace(draft, options).result
        new_ops = {step.op for step in steps if step.op}
        wrong = [found for found in final.findings if found.rule == "wrong-result" and found.op in new_ops]
        require_no_errors(final, [*new_errors(self._original.result, final), *wrong])
        launches = self.require_same_results(draft, steps, compiled=compiles(final))
        proved = [self._same_results()]
        gaps = [*(gap for step in steps for gap in step.not_proved), *self._gaps_in_record(), *final.not_checked]
        if compiles(final):
            compiled, varied_gaps = self._compile_variants(draft)
            gaps += varied_gaps
            backends = joined(list(options.backends))
            everywhere = compiled
            if self._runner.job.is_large and options.backends != ("eager",):
                everywhere = [call for call in compiled if call.kind is Varied.NOTHING]
                gaps.append(
                    NotChecked(f"other shapes under {options.backends[-1]}", "so large a target is compiled once")
                )
            proved.append(
                f"It compiles with `fullgraph=True` under {backends}, and gives the same on {_counted(everywhere)}."
            )
            if everywhere != compiled:
                proved.append(f"Under eager, it gives the same on {_counted(compiled)}.")
        else:
            before, after = (sum(count_findings(result).values()) for result in (self._original.result, final))
            proved.append(f"Findings go from {before} to {after}.")
        proved += (
            f"`{launch.op}` is called {_times(launch.compiled)} compiled and {_times(launch.uncompiled)} uncompiled."
            for launch in launches
        )
        faults = [finding for finding in final.findings if RULES[finding.rule].family is Family.CORRECTNESS]
        if clean := [f"`{op}`" for op in final.probes if not any(fault.op == op for fault in faults)]:
            proved.append(f"The audit finds nothing in {joined(clean)}.")
        return Proof(final, tuple(proved), tuple(dict.fromkeys(gaps)))

    def so_far(self, last: Diagnosis, steps: Sequence[Step]) -> Proof:
        """Return what was shown for each of the steps as it was taken."""
        unfinished = NotChecked("the edits together, under every backend", "`fix` stopped before its last check")
        gaps = (unfinished, *(gap for step in steps for gap in step.not_proved), *self._gaps_in_record())
        return Proof(last.result, (self._same_results(),), tuple(dict.fromkeys(gaps)))

    def _same_results(self) -> str:
        has_gradients = self._recorded[0].has_gradients
        results = "Results, written inputs and gradients" if has_gradients else "Results and written inputs"
        return f"{results} equal the original's, uncompiled, on {_counted(self._recorded)}."

    def _gaps_in_record(self) -> Iterator[NotChecked]:
        example = self._recorded[0]
        yield from (
            NotChecked(f"all of {what}", "two equal calls of the original differ in it") for what in example.undefined
        )
        if not example.has_gradients:
            yield NotChecked("gradients", "no example's result needs any")
        if not any(call.kind is Varied.SHAPE for call in self._recorded):
            yield NotChecked(
                "other shapes", "the original takes none of those that were tried. `example_calls()` can give some"
            )
        if not any(call.kind is Varied.VALUES for call in self._recorded):
            yield NotChecked("other values", "only floats are varied, where the original takes that")

    def _compile_variants(self, draft: Draft) -> tuple[list[Recorded], list[NotChecked]]:
        """Compile a few calls of each kind, so that sizes become symbolic. Leave out any that takes another path."""
        by_kind = {kind: [call for call in self._recorded if call.kind is kind] for kind in Varied}
        shapes = list({call.size: call for call in reversed(by_kind[Varied.SHAPE])}.values())[::-1]
        shapes += [call for call in by_kind[Varied.SHAPE] if call not in shapes]
        others = [*shapes[:_MOST_SHAPES_COMPILED], *by_kind[Varied.LAYOUT][:1], *by_kind[Varied.SETTING][:1]]
        if self._runner.job.is_large:
            others = [*by_kind[Varied.SHAPE][:1], *by_kind[Varied.SETTING][:1]]
        base = [self._recorded[0], *by_kind[Varied.VALUES]]
        if not self._obstacle(draft, [*base, *others]):
            return [*by_kind[Varied.NOTHING], *base[1:], *others], []
        obstacles = {call: self._obstacle(draft, [*base, call]) for call in others}
        gaps = [NotChecked(f"compiling with {call.description}", why) for call, why in obstacles.items() if why]
        return [*by_kind[Varied.NOTHING], *(call for call, why in obstacles.items() if not why)], gaps

    def _obstacle(self, draft: Draft, calls: Sequence[Recorded]) -> str | None:
        """Return why these calls do not compile, if they do not. Decline the change if it is at fault."""
        options = dataclasses.replace(self._runner.job.options, quick=True)
        if self._runner.job.is_large:
            options = dataclasses.replace(options, backends=("eager",), mode=None)
        traced = self._runner.trace(
            draft, options, TraceRecordedTask(self._folder, tuple(call.trial for call in calls))
        )
        errors = [finding for finding in traced.result.findings if finding.severity is Severity.ERROR]
        if any(seen.found.failed_check for seen in each(traced.events, BreakSeen)):
            return "a `torch._check` in the fake refuses it"
        ours = [err for err in errors if RULES[err.rule].family is not Family.BREAKS or self.is_in_new_code(err, draft)]
        require_no_errors(traced.result, ours)
        return (
            f"it takes another path, on which {errors[0].message}. Add such a call to the examples" if errors else None
        )

    def is_in_new_code(self, finding: Finding, draft: Draft, earlier: Draft | None = None) -> bool:
        if not finding.location:
            return False
        path = os.path.realpath(os.path.join(self._runner.job.start, finding.location.file))
        return path in draft.edited and finding.location.line in draft.new_lines(path, earlier or self._original.draft)


def _counted(calls: Sequence[Recorded]) -> str:
    counts = Counter(call.kind for call in calls)
    examples = counts.pop(Varied.NOTHING)
    parts = ["other values" if kind is Varied.VALUES else counted(n, _NOUNS[kind]) for kind, n in counts.items()]
    return joined([f"the example{'s' * (examples > 1)}", *parts])


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")
