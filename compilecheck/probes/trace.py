"""Runs the `trace` probes in order."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch

from .._torch import entry, isolation, version
from .._torch.dry_run import NotTraced
from ..kernels import randomness
from ..model.audit import AuditWanted
from ..model.code import Owner
from ..model.events import (
    Emit,
    Entered,
    FrameSkipped,
    Occasion,
    Phase,
    RootsFound,
    TargetLoaded,
    TargetRaised,
    Unchecked,
)
from ..model.kernels import Label
from ..model.phrases import joined
from ..model.request import AuditTask, CompileOptions
from .audit.needs import audit_task
from .backends.offsets import blame_offsets, try_offsets
from .backends.precision import blame_precision
from .backends.probe import BackendProbe
from .backends.recompiles import RecompileProbe
from .backends.scalars import blame_scalar_types
from .backends.sequence import Sequence, run_uncompiled
from .backends.vacuous import informative_calls, vacuous_results
from .breaks.search import BreakProbe
from .target.adapted import take_adapted
from .target.calls import Call
from .target.describe import Describer
from .target.exercise import summary
from .target.observation import Observation
from .target.printing import prints_noted
from .target.subject import Subject, came_from_target

_MOST_NAMED = 3
_GPU_STARTERS = ("torch.cuda", "triton.runtime.driver")


def raised(error: BaseException, describer: Describer) -> TargetRaised:
    failure = describer.failure(error)
    asked_for_gpu = bool(failure.stack) and failure.stack[-1].module in _GPU_STARTERS
    return TargetRaised(failure, wanted_gpu=asked_for_gpu and not torch.cuda.is_available())


def subject_for(
    target: Callable[..., Any],
    name: str,
    calls: list[Call],
    describer: Describer,
    emit: Emit,
    home: ModuleType | None = None,
) -> Subject:
    """Return the subject. `home` is the module in which the user has named the target."""
    target, was_compiled = entry.uncompiled(target)
    # Whoever makes a library's layer in a file of their own is that library's user, and not its author.
    definition = describer.definition(target)
    binding = describer.binding(home, name) if home and definition and definition.owner is Owner.LIBRARY else None
    describer = describer.checking_file(str(home.__file__)) if home and binding else describer.checking(target)
    emit(RootsFound(describer.roots))
    emit(TargetLoaded(name, binding or describer.definition(target), was_compiled))
    return Subject(target, name, calls, describer)


def trace(
    subject: Subject,
    options: CompileOptions,
    emit: Emit,
    *,
    cold: bool = True,
    scratch: str | None = None,
) -> AuditTask | None:
    """Run the probes, and return the audit that the target needs, if it needs one."""
    if version.is_newer_than_tested():
        emit(Unchecked("this torch release", f"{torch.__version__} is newer than any that compilecheck was tested on"))
    take_adapted()
    task = None
    with randomness.preserved():
        try:
            task = _Trace(subject, options, emit).run(cold, scratch)
        except NotTraced:
            emit(RecompileProbe(subject).skipped())
    emit(take_adapted())
    if task:
        emit(AuditWanted(task))
    return task


class _Trace:
    def __init__(self, subject: Subject, options: CompileOptions, emit: Emit) -> None:
        self._subject, self._options, self._emit = subject, options, emit
        self._breaks = BreakProbe(subject, options.dynamic, emit)
        self._vacuous: set[Label] | None = None
        """These results hold only zeros, NaN or infinities in every example, so comparing them proves nothing."""

    def run(self, cold: bool, scratch: str | None) -> AuditTask | None:
        # A lazy build happens once, so it can be seen only before the first real call.
        broken = False
        if cold:
            self._emit(Entered(Phase.COLD_TRACE))
            broken = self._breaks.search(warm=False)

        references = run_references(self._subject, self._subject.calls, self._emit, self._note_vacuous)
        if references is None:
            return None
        first = self._options.backends[0]
        self._emit(Entered(Phase.COMPILED, first))
        refusal = RecompileProbe(self._subject).why_not_traced(first)
        # An earlier compile that met these breaks may have marked the frame; that is no further cause.
        if refusal and not (broken and isinstance(refusal, FrameSkipped)):
            self._emit(refusal)
        if broken:
            self._breaks.search(warm=True)
        if not (broken or refusal):
            sequence = Sequence(self._subject, references, self._emit)
            del references
            with isolation.fresh_graph_caches(scratch):
                self._look_closer(list(self._run_backends(sequence, scratch)), sequence, scratch)
        if self._options.quick:
            return None
        self._emit(Entered(Phase.AUDIT))
        return audit_task(self._subject, self._breaks, self._options, self._emit)

    def _run_backends(self, sequence: Sequence, scratch: str | None) -> Iterator[BackendProbe]:
        for backend in self._options.backends:
            self._emit(Entered(Phase.COMPILED, backend))
            probe = BackendProbe(backend, self._subject, sequence, self._options, self._breaks, self._emit)
            has_run = probe.run()
            if backend == "inductor" and (probe.differed or not has_run) and torch.cuda.is_initialized():
                for event in blame_scalar_types(probe, scratch):
                    self._emit(event)
            if probe.differed and backend != "eager":
                for event in blame_offsets(probe, scratch):
                    self._emit(event)
            if not has_run:
                return
            yield probe

    def _note_vacuous(self, reference: Observation) -> None:
        if self._vacuous is None or self._vacuous:
            found = vacuous_results(reference)
            self._vacuous = found & (self._vacuous or found)

    def _look_closer(self, probes: list[BackendProbe], sequence: Sequence, scratch: str | None) -> None:
        if probes and not self._options.quick:
            self._emit(Entered(Phase.AUDIT))
            if not any(probe.differed for probe in probes):
                for round_, probe in enumerate(probes):
                    probe.try_new_values(round_)
            if not any(probe.differed for probe in probes):
                self._try_informative_values(probes, sequence.step(0).call)
            for probe in probes:
                probe.find_redrawn_calls()
            if first := next((probe for probe in probes if probe.differed), None):
                first.locate_difference()
                for event in blame_precision(first, scratch):
                    self._emit(event)
            elif not any(probe.find_merged_calls() for probe in probes) and probes[-1].backend == "inductor":
                for event in try_offsets(probes[-1], scratch):
                    self._emit(event)
        if probes and self._vacuous and not any(probe.differed for probe in probes):
            reason = "only zeros, NaN or infinities are in it, whatever was tried, so its comparison proves nothing"
            self._emit(Unchecked(joined(sorted(map(str, self._vacuous))[:_MOST_NAMED]), reason))

    def _try_informative_values(self, probes: list[BackendProbe], example: Call) -> None:
        for at, call in enumerate(informative_calls(self._subject, example, is_vacuous=bool(self._vacuous))):
            try:
                vacuous = vacuous_results(run_uncompiled(self._subject, call))
            except Exception as error:
                if not came_from_target(error):
                    raise
                continue  # these values do not suit it
            if not at or (self._vacuous or set()) - vacuous:
                for probe in probes:
                    probe.try_call(call, Occasion.TELLING_VALUES)
            self._vacuous = vacuous & (self._vacuous or set())
            if not self._vacuous:
                return


def run_references(
    subject: Subject, calls: Iterable[Call], emit: Emit, look_at: Callable[[Observation], None] = lambda reference: None
) -> list[Observation] | None:
    """Run each call uncompiled and return the observations. If the target raises, report that and return `None`."""
    emit(Entered(Phase.REFERENCE))
    references: list[Observation] = []
    for call in calls:
        try:
            with contextlib.nullcontext() if references else prints_noted(emit):
                reference = run_uncompiled(subject, call)
        except (Exception, SystemExit) as error:
            if not came_from_target(error):
                raise
            emit(raised(error, subject.describer))
            return None
        look_at(reference)
        references.append(replace(reference.without_large_values(), ending=None))
        del reference
    if error_in_backward := next((seen.backward_error for seen in references if seen.backward_error), None):
        emit(Unchecked("gradients", f"backward raises uncompiled too ({summary(error_in_backward)})"))
    return references
