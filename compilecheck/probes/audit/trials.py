"""Runs the audit's trials in order. Each is a run of the target, with experiments on the ops that it calls."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._torch import custom_ops, isolation
from ..._torch.dispatch import Arguments, Overload
from ..._torch.gpu import gpu_works, synchronize
from ...kernels import randomness
from ...kernels.call import KernelCall
from ...kernels.intercept import MOST_PER_TRIAL, MOST_SIGNATURES, Signatures
from ...kernels.memory import ONES, ZEROS, Allocations
from ...model.audit import OpCall, Unwritten
from ...model.events import CheckerFailed, Emit, Event, TrialBegun, Unchecked
from ...model.kernels import Variation, Varied
from ...model.report import Scope
from ...model.request import AuditTask
from ..target.calls import MOST_CALLS_EXPLORED, Call
from ..target.exercise import OwnError, describe_call, exercise, summary
from ..target.gradients import backward
from ..target.observation import Observation, differences
from ..target.subject import Subject
from ..target.variations import InputVariations, Variant
from ..trials import Trial, run_trials
from . import pointers, schema, streams
from .backwards import Backwards
from .call_checks import CallChecks
from .watcher import OpHistories, OpHistory, Watcher

Experiment = Callable[[KernelCall, schema.Describe], Iterator[Event]]


def audit(subject: Subject, task: AuditTask, first: int, dynamic: bool | None, emit: Emit) -> None:
    """Run the audit's trials from this number on."""
    try:
        with randomness.preserved():
            _Audit(subject, task, dynamic, emit).run(first)
    except (OwnError, Exception) as error:  # any fault of the audit's is reported as a checker failure
        cause = error.__cause__ if isinstance(error, OwnError) else None
        if gpu_works():
            emit(CheckerFailed(subject.describer.failure(cause or error)))


class _Audit:
    def __init__(self, subject: Subject, task: AuditTask, dynamic: bool | None, emit: Emit) -> None:
        self._subject, self._task, self._dynamic, self._emit = subject, task, dynamic, emit
        self._calls = subject.calls[:MOST_CALLS_EXPLORED]
        self._histories: OpHistories = defaultdict(OpHistory)

    def run(self, first: int) -> None:
        # The other trials build on this one, so each new process repeats it.
        self._emit(TrialBegun(0, "the ops on the example inputs"))
        if custom_ops.foreign_ops() or not self._task.after_crash:
            self._examples()
        run_trials(() if self._task.after_crash else self._later_trials(), first, self._emit)

    def _trial(self, what: str, run: Callable[[], None], *, risky: bool = False) -> Trial:
        return Trial(run if (self._task.risky if risky else self._task.safe) else None, what)

    def _later_trials(self) -> Iterator[Trial]:
        on_gpu = any(history.uses_gpu for history in self._histories.values())
        if any(history.was_examined for history in self._histories.values()):
            yield self._trial("the ops' backwards", self._backwards)
            if on_gpu:
                yield self._trial("the ops on a side stream", self._on_each_op(streams.on_a_busy_stream))
            else:
                reason = "the ops ran on the CPU" if torch.cuda.is_available() else "no GPU"
                self._emit(Unchecked("streams and CUDA graphs", reason, Scope.GPU))
            variations = InputVariations(self._subject)
            for gap in variations.gaps():
                self._emit(gap)
            for variant in variations.all():
                run = functools.partial(self._variant, variant, variations.is_cut_down)
                yield self._trial(f"the ops with {variant.variation.description}", run, risky=variant.risky)
            yield self._trial("the ops with other arguments", self._on_each_op(schema.with_other_arguments), risky=True)
        if self._task.addresses:
            yield self._trial("dangling pointers", self._pointers, risky=True)
        if on_gpu:
            yield self._trial("the ops under CUDA graphs", self._on_each_op(streams.in_a_cuda_graph), risky=True)
        for name, history in self._histories.items():
            if history.skipped:
                self._emit(Unchecked(f"`{name}`", history.skipped))

    def _describe(self, call: KernelCall) -> OpCall:
        return describe_call(call.kernel, call.arguments, call.variation, self._subject.describer)

    def _examples(self) -> None:
        signatures = Signatures(MOST_SIGNATURES)
        for call in self._calls:
            error = self._examine(call, Variation(), signatures, is_reshaped=False)
            if error and gpu_works():
                self._emit(Unchecked("some calls of the ops", f"the audit made the target raise {summary(error)}"))
        synchronize()
        if len(self._subject.calls) > len(self._calls):
            self._emit(Unchecked("the ops in later calls", f"only the first {len(self._calls)} calls are audited"))
        for name in signatures.capped:
            reason = f"only {MOST_SIGNATURES} distinct calls are audited, {MOST_PER_TRIAL} for the same tensors"
            self._emit(Unchecked(f"further calls of `{name}`", reason))

    def _variant(self, variant: Variant, is_cut_down: bool) -> None:
        is_reshaped = is_cut_down or variant.variation.kind is Varied.SHAPE
        finish = functools.partial(backward, lay_out=variant.lay_out)
        self._examine(variant.make(), variant.variation, Signatures(MOST_PER_TRIAL), is_reshaped, finish)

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
            checks = CallChecks(kernel_call, self._histories[kernel_call.name], self._describe)
            for event in checks.events(place, is_reshaped):
                if isinstance(event, Unwritten):
                    unwritten.append(event)  # judging it takes further runs of the target, which is running now
                else:
                    self._emit(event)

        watcher = Watcher(variation, signatures, self._histories, examine)
        error = exercise(self._subject, call, watcher, finish)
        reaches = functools.cache(functools.partial(reaches_result, self._subject, call))
        for event in unwritten:
            found = True if event.beyond else reaches(None if event.is_argument else event.call.op.name)
            self._emit(dataclasses.replace(event, reaches_result=found))
        return error

    def _backwards(self) -> None:
        Backwards(self._subject, self._histories, self._emit).follow(self._calls)

    def _on_each_op(self, experiment: Experiment) -> Callable[[], None]:
        def on_call(call: KernelCall, _: int) -> None:
            for event in experiment(call, self._describe):
                self._emit(event)

        def run() -> None:
            watcher = Watcher(Variation(), Signatures(MOST_PER_TRIAL), self._histories, on_call)
            exercise(self._subject, self._calls[0], watcher)

        return run

    def _pointers(self) -> None:
        for event in pointers.dangling(self._subject, self._dynamic):
            self._emit(event)


class _Filling(Allocations):
    """Fills what one op allocates with a byte, or with no op what the target allocates. The rest gets zeros."""

    def __init__(self, op: str | None, byte: int) -> None:
        super().__init__(ZEROS if op else byte)
        self._op, self._its_byte = op, byte

    def on_custom_op(self, op: Overload, arguments: Arguments) -> Any:
        return Allocations(self._its_byte if op.name() == self._op else ZEROS).inside(op, arguments)


def reaches_result(subject: Subject, call: Call, op: str | None) -> bool | None:
    """Return whether unwritten memory changes the result, or `None` if the target raises or is not reproducible."""

    def observed(byte: int) -> Observation:
        def target(*args: Any, **kwargs: Any) -> Any:
            with _Filling(op, byte):
                return subject.target(*args, **kwargs)

        with isolation.uncompiled():
            return subject.observe(target, call, around_backward=_Filling(op, byte))

    try:
        expected = observed(ZEROS)
        tolerance = expected.estimated_tolerance()
        if not differences(expected, observed(ONES), tolerance):
            return False
        return None if differences(expected, observed(ZEROS), tolerance) else True
    except Exception:  # the target may raise anything
        return None
