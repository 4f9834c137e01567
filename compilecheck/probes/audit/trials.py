"""The audit's trials, in order. Each is a run of the target, with experiments on the ops that it calls."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from ..._torch import custom_ops
from ...model.audit import GPU_TRIALS, AuditEnded, TrialBegun, Unwritten, Variation, Varied
from ...model.events import CheckerFailed, Emit, Event, Unchecked
from ...model.request import AuditPart
from .. import randomness
from ..breaks import MOST_CALLS_SURVEYED
from ..calls import Call
from ..gradients import backward
from ..subject import Subject, gpu_works, synchronize
from . import op_arguments, pointers, streams
from .backwards import Backwards
from .dossier import Dossier, Dossiers
from .examination import Examination
from .exercise import OwnError, exercise, summary
from .reach import reaches_result
from .specimen import Specimen
from .variations import Variant, Variations
from .watcher import MOST_PER_TRIAL, MOST_SIGNATURES, Signatures, Watcher

Experiment = Callable[[Specimen], Iterator[Event]]


@dataclass(frozen=True)
class _Trial:
    what: str
    run: Callable[[], None]
    risky: bool = False


def audit(subject: Subject, part: AuditPart, dynamic: bool | None, emit: Emit) -> None:
    """Ends with `AuditEnded`, unless a trial fails or leaves the GPU unusable. The rest then needs a new process."""
    try:
        with randomness.preserved():
            _Audit(subject, part, dynamic, emit).run()
    except (OwnError, Exception) as error:
        cause = error.__cause__ if isinstance(error, OwnError) else None
        if gpu_works():
            emit(CheckerFailed(subject.describer.failure(cause or error)))


class _Audit:
    def __init__(self, subject: Subject, part: AuditPart, dynamic: bool | None, emit: Emit) -> None:
        self._subject, self._part, self._dynamic = subject, part, dynamic
        self._describer, self._emit = subject.describer, emit
        self._calls = subject.calls[:MOST_CALLS_SURVEYED]
        self._dossiers: Dossiers = defaultdict(Dossier)

    def run(self) -> None:
        # The others build on the first, so it is repeated in each new process.
        self._emit(TrialBegun(0, "the ops on the example inputs"))
        if custom_ops.foreign_ops() or not self._part.after_crash:
            self._examples()
        if self._part.after_crash:
            self._emit(AuditEnded())
            return
        for number, trial in enumerate(self._later_trials(), 1):
            if number >= self._part.first and (self._part.risky if trial.risky else self._part.safe):
                self._emit(TrialBegun(number, trial.what))
                trial.run()
                synchronize()
        for name, dossier in self._dossiers.items():
            if dossier.skipped:
                self._emit(Unchecked(f"`{name}`", dossier.skipped))
        self._emit(AuditEnded())

    def _later_trials(self) -> Iterator[_Trial]:
        on_gpu = any(dossier.uses_gpu for dossier in self._dossiers.values())
        if any(dossier.was_examined for dossier in self._dossiers.values()):
            yield _Trial("the ops' backwards", self._backwards)
            if on_gpu:
                yield _Trial("the ops on a side stream", functools.partial(self._each_op, streams.on_a_busy_stream))
            else:
                reason = "the ops ran on the CPU" if torch.cuda.is_available() else "no GPU"
                self._emit(Unchecked(GPU_TRIALS, reason))
            yield from self._varied()
            yield _Trial("the ops with other arguments", functools.partial(self._each_op, op_arguments.events), True)
        if self._part.addresses:
            yield _Trial("dangling pointers", self._pointers, risky=True)
        if on_gpu:
            yield _Trial("the ops under CUDA graphs", functools.partial(self._each_op, streams.in_a_cuda_graph), True)

    def _varied(self) -> Iterator[_Trial]:
        variations = Variations(self._subject)
        for gap in variations.gaps():
            self._emit(gap)
        for variant in variations.all():
            run = functools.partial(self._variant, variant, variations.is_cut_down)
            yield _Trial(f"the ops with {variant.variation.description}", run, variant.risky)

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

        def examine(specimen: Specimen, place: int) -> None:
            for event in Examination(specimen, self._dossiers[specimen.name]).events(place, is_reshaped):
                if isinstance(event, Unwritten):
                    unwritten.append(event)  # judging it takes further runs of the target, which is running now
                else:
                    self._emit(event)

        watcher = Watcher(variation, signatures, self._dossiers, self._describer, examine)
        error = exercise(self._subject, call, watcher, finish)
        reaches = functools.cache(functools.partial(reaches_result, self._subject, call))
        for event in unwritten:
            found = True if event.beyond else reaches(None if event.is_argument else event.call.op.name)
            self._emit(dataclasses.replace(event, reaches_result=found))
        return error

    def _backwards(self) -> None:
        Backwards(self._subject, self._dossiers, self._emit).follow(self._calls)

    def _each_op(self, experiment: Experiment) -> None:
        def run(specimen: Specimen, _: int) -> None:
            for event in experiment(specimen):
                self._emit(event)

        watcher = Watcher(Variation(), Signatures(MOST_PER_TRIAL), self._dossiers, self._describer, run)
        exercise(self._subject, self._calls[0], watcher)

    def _pointers(self) -> None:
        for event in pointers.dangling(self._subject, self._dynamic):
            self._emit(event)
