"""Runs the audit's trials in order. Each is a run of the target, with experiments on the kernels that it calls."""

import dataclasses
import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch

from ..._torch import custom_ops
from ..._torch.gpu import gpu_works, synchronize
from ..._torch.triton_launches import Launch, launches_seen, without_autotuning
from ...kernels import randomness
from ...kernels.call import KernelCall
from ...kernels.intercept import MOST_PER_TRIAL, MOST_SIGNATURES, Signatures
from ...kernels.memory import ZEROS
from ...model.audit import CachedByAddress, KernelKind, OpCall, Origin, PointerDangled, Unwritten
from ...model.events import CheckerFailed, Emit, Event, TrialBegun, Unchecked, last
from ...model.kernels import Variation, Varied
from ...model.report import Scope
from ...model.request import AuditTask
from ..target.calls import MOST_CALLS_EXPLORED, Call
from ..target.describe import function_of, has_other_ranks
from ..target.exercise import OwnError, exercise, summary
from ..target.gradients import backward
from ..target.subject import Subject
from ..target.variations import IGNORED_LABEL, InputVariations, Variant
from ..trials import Trial, run_trials
from . import addresses, offsets, pointers, schema, streams
from .backward_writes import BackwardWrites
from .backwards import Backwards
from .call_checks import CallChecks
from .describing import described
from .discovery import Kernels, discover
from .reference import Reference, ReferenceCheck
from .unwritten import reaches_result
from .watcher import OnlyRepeats, OpHistories, OpHistory, Watcher, WouldOverrun
from .with_breaks import compare_with_breaks

_COLLECTIVE = re.compile("all_?(reduce|gather|to_?all)|reduce_?scatter|send|recv|comm|nccl", re.IGNORECASE)

Experiment = Callable[[KernelCall, schema.Describe], Iterator[Event]]


def audit(
    subject: Subject, task: AuditTask, first: int, dynamic: bool | None, emit: Emit, reference: Reference | None = None
) -> None:
    """Run the audit's trials from this number on."""
    try:
        with randomness.preserved(), without_autotuning():
            _Audit(subject, task, dynamic, emit, reference).run(first)
    except (OwnError, Exception) as error:  # any fault of the audit's is reported as a checker failure
        cause = error.__cause__ if isinstance(error, OwnError) else None
        if gpu_works():
            emit(CheckerFailed(subject.describer.failure(cause or error)))


class _Audit:
    def __init__(
        self, subject: Subject, task: AuditTask, dynamic: bool | None, emit: Emit, reference: Reference | None
    ) -> None:
        self._subject, self._task, self._dynamic, self._emit = subject, task, dynamic, emit
        self._calls = subject.calls[:MOST_CALLS_EXPLORED]
        self._histories: OpHistories = defaultdict(OpHistory)
        self._kernels, self._has_ignored_label = Kernels(), _mentions_ignored_label(subject.target)
        self._reference = reference and ReferenceCheck(subject, reference, self._is_safe)
        self._example_overruns = self._dangles = False
        self._last_new = math.inf

    def run(self, first: int) -> None:
        # The other trials build on this one, so each new process repeats it.
        self._emit(TrialBegun(0, "the kernels on the example inputs"))
        if not self._task.after_crash:  # it would run the kernels outside the guard bands
            self._discover()
        if custom_ops.foreign_ops() or not self._task.after_crash:
            self._examples()
        run_trials(() if self._task.after_crash else self._later_trials(), first, self._emit)

    def _discover(self) -> None:
        seen: set[object] = set()

        def on_launch(launch: Launch) -> None:
            if launch.function not in seen and (wraps := offsets.wrapping_offset(launch, self._subject.describer)):
                self._emit(wraps)
            seen.add(launch.function)

        with launches_seen(on_launch):
            found = discover(self._subject)
        self._kernels = found.only_ops() if self._task.ops_only else found
        for name in (*found.ops, *found.launchers.values()) if has_other_ranks() else ():
            if _COLLECTIVE.search(name):  # it may do that without torch, and would wait for each extra call
                self._histories[name].skipped = "its name says that it communicates with other ranks"

    def _trial(self, what: str, run: Callable[[], None], *, risky: bool = False) -> Trial:
        return Trial(run if (self._task.risky if risky else self._task.safe) else None, what)

    def _later_trials(self) -> Iterator[Trial]:
        was_examined = any(history.was_examined for history in self._histories.values())
        if was_examined or self._kernels.functions:
            yield self._trial("the kernels' backwards", self._backwards)
        if has_other_ranks():
            reason = "with several ranks, each would have to take the same path on them"
            self._emit(Unchecked("the kernels on other inputs", reason))
        else:
            yield from self._trials_for_one_rank(was_examined)
        for name, history in self._histories.items():
            if history.skipped:
                self._emit(Unchecked(f"`{name}`", history.skipped))

    def _trials_for_one_rank(self, was_examined: bool) -> Iterator[Trial]:
        on_gpu = any(history.uses_gpu for history in self._histories.values())
        if self._kernels.functions and not self._example_overruns:
            yield self._trial(
                "what the backwards write", self._emitting(BackwardWrites(self._subject, self._kernels).events)
            )
        if self._reference:
            yield self._trial("the reference", self._compare_examples)
        if on_gpu:
            yield self._trial("the kernels on a side stream", self._on_each_kernel(streams.on_a_busy_stream))
        elif was_examined:
            reason = "the kernels ran on the CPU" if torch.cuda.is_available() else "no GPU"
            self._emit(Unchecked("streams and CUDA graphs", reason, Scope.GPU))
        if was_examined or self._reference:
            yield from self._variants()
        if was_examined and self._kernels.ops:
            run = self._on_each_kernel(schema.with_other_arguments)
            yield self._trial("the ops with other arguments", run, risky=True)
        if any(history.may_be_cached or history.cache for history in self._histories.values()):
            yield self._trial("the ops' caches by address", self._caches, risky=True)
        if self._task.addresses:
            yield self._trial("dangling pointers", self._pointers, risky=True)
        if (backend := self._task.with_breaks) and not self._example_overruns:
            run = functools.partial(self._with_breaks, backend)
            yield self._trial("results with graph breaks", run, risky=True)
        if on_gpu:
            yield self._trial(
                "the kernels under CUDA graphs", self._on_each_kernel(streams.in_a_cuda_graph), risky=True
            )

    def _variants(self) -> Iterator[Trial]:
        variations = InputVariations(self._subject, self._kernels.bytes_made)
        for gap in variations.gaps():
            self._emit(gap)
        for variant in variations.for_the_audit(self._has_ignored_label):
            # In another dtype, only a fake or a reference has something to be compared with.
            if variant.variation.kind is not Varied.DTYPE or self._kernels.ops or self._reference:
                run = functools.partial(self._variant, variant, variations.is_cut_down)
                yield self._trial(f"the kernels with {variant.variation.description}", run, risky=variant.risky)

    def _caches(self) -> None:
        def try_the_rest(call: KernelCall, describe: schema.Describe) -> Iterator[Event]:
            history = self._histories[call.name]
            labels, history.may_be_cached = [label for label in history.may_be_cached if label in call.tensors], []
            yield from (found := list(addresses.caches(call, labels, describe, self._subject)))
            history.cache = history.cache or last(found, CachedByAddress)

        self._on_each_kernel(try_the_rest)()
        for cache in [history.cache for history in self._histories.values() if history.cache]:
            if cache.origin is not Origin.COMPUTED and not self._example_overruns:
                self._emitting(addresses.in_other_calls, cache, self._describe, self._subject)()

    def _pointers(self) -> None:
        for event in pointers.dangling(self._subject, self._dynamic):
            self._dangles |= isinstance(event, PointerDangled)
            self._emit(event)

    def _with_breaks(self, backend: str) -> None:
        if not self._dangles:  # it would really use the freed memory
            self._emitting(compare_with_breaks, self._subject, backend, self._dynamic)()

    def _emitting(self, experiment: Callable[..., Iterator[Event]], *args: object) -> Callable[[], None]:
        def run() -> None:
            for event in experiment(*args):
                self._emit(event)

        return run

    def _describe(self, call: KernelCall) -> OpCall:
        return described(call, self._kernels, self._subject.describer)

    def _watched(self, call: Call, watcher: Watcher, finish: Callable[..., object] = backward) -> BaseException | None:
        try:
            return exercise(self._subject, call, watcher.with_others(self._kernels), finish)
        except OnlyRepeats:
            return None
        except WouldOverrun as stop:
            return stop.with_traceback(None)

    def _is_safe(self, call: Call) -> bool:
        overruns: list[object] = []

        def note_overruns(kernel_call: KernelCall, _: int) -> None:
            if (run := kernel_call.attempt(ZEROS)) and run.overruns:
                self._histories[kernel_call.name].overruns = True
                overruns.append(kernel_call.name)

        error = self._watched(call, Watcher(Variation(), Signatures(MOST_PER_TRIAL), self._histories, note_overruns))
        return not (error or overruns)

    def _compare_examples(self) -> None:
        assert self._reference
        for call in self._calls:
            self._emitting(self._reference.events, call, Variation())()

    def _examples(self) -> None:
        signatures = Signatures(MOST_SIGNATURES)
        for call in self._calls:
            error = self._examine(call, Variation(), signatures, is_reshaped=False, finish=self._example_backward)
            if isinstance(error, WouldOverrun):
                self._example_overruns = True
                self._emit(Unchecked("the kernels after the one that overruns", "running it would corrupt memory"))
            elif error and gpu_works():
                self._emit(Unchecked("some calls of the kernels", f"the audit made the target raise {summary(error)}"))
        synchronize()
        if len(self._subject.calls) > len(self._calls):
            self._emit(Unchecked("the kernels in later calls", f"only the first {len(self._calls)} calls are audited"))
        for name in signatures.capped:
            reason = f"only {MOST_SIGNATURES} distinct calls are audited, {MOST_PER_TRIAL} for the same tensors"
            self._emit(Unchecked(f"further calls of `{name}`", reason))

    def _example_backward(self, output: object) -> None:
        try:
            backward(output)
        except Exception as error:  # the user's backward may raise anything
            self._emit(Unchecked("the rest of the backward's kernels", f"the backward raises {summary(error)}"))

    def _variant(self, variant: Variant, is_cut_down: bool) -> None:
        is_reshaped = is_cut_down or variant.variation.kind is Varied.SHAPE
        finish = functools.partial(backward, lay_out=variant.lay_out)
        error = self._examine(
            call := variant.make(), variant.variation, Signatures(MOST_PER_TRIAL), is_reshaped, finish
        )
        may_overrun = any(history.overruns for history in self._histories.values())
        if self._reference and not error and (not may_overrun or self._is_safe(call)):
            for event in self._reference.events(call, variant.variation, has_ties=variant.has_ties):
                self._emit(event)

    def _examine(
        self,
        call: Call,
        variation: Variation,
        signatures: Signatures,
        is_reshaped: bool,
        finish: Callable[..., object] = backward,
    ) -> BaseException | None:
        unwritten: list[Unwritten] = []

        def examine(kernel_call: KernelCall, place: int) -> None:
            self._has_ignored_label |= any(_is_ignored_label(value) for value in kernel_call.arguments.values())
            checks = CallChecks(kernel_call, self._histories[kernel_call.name], self._describe, self._subject)
            for event in checks.events(place, is_reshaped):
                if isinstance(event, Unwritten):
                    unwritten.append(event)  # judging it takes further runs of the target, which is running now
                else:
                    self._emit(event)

        is_example = variation.kind is Varied.NOTHING
        watcher = Watcher(variation, signatures, self._histories, examine, math.inf if is_example else self._last_new)
        error = self._watched(call, watcher, finish)
        if call is self._calls[0] and not error:
            self._last_new = watcher.last_new
        reaches = functools.cache(functools.partial(reaches_result, self._subject, call))
        for event in unwritten:
            is_op = event.call.op.kind is KernelKind.OP and not event.is_argument
            found = None if isinstance(error, WouldOverrun) else reaches(event.call.op.name if is_op else None)
            self._emit(dataclasses.replace(event, reaches_result=found))
        return error

    def _backwards(self) -> None:
        Backwards(self._subject, self._kernels, self._histories, self._emit).follow(self._calls)

    def _on_each_kernel(self, experiment: Experiment) -> Callable[[], None]:
        def on_call(call: KernelCall, _: int) -> None:
            for event in experiment(call, self._describe):
                self._emit(event)

        def run() -> None:
            watcher = Watcher(Variation(), Signatures(MOST_PER_TRIAL), self._histories, on_call, self._last_new)
            self._watched(self._calls[0], watcher)

        return run


def _is_ignored_label(value: object) -> bool:
    return type(value) is int and value == IGNORED_LABEL


def _mentions_ignored_label(target: object) -> bool:
    """Return whether the target's own code knows of that label. Any other kernel would take it for an index."""
    function = function_of(target)
    return bool(
        function and any(map(_is_ignored_label, (*function.__code__.co_consts, *(function.__defaults__ or ()))))
    )
