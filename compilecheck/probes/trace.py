"""The `trace` probes, in order."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .._torch import entry, isolation, version
from .._torch.dry_run import NotTraced
from ..model.events import (
    Emit,
    Entered,
    FrameSkipped,
    Phase,
    RootsFound,
    TargetLoaded,
    TargetRaised,
    Unchecked,
)
from ..model.request import CompileOptions
from . import randomness
from .agreement import run_uncompiled
from .audit.census import take_census
from .audit.exercise import summary
from .backends import BackendProbe
from .breaks import BreakProbe
from .calls import Call
from .describe import Describer
from .recompiles import RecompileProbe
from .subject import Observation, Subject, came_from_target

_GPU_STARTERS = ("torch.cuda", "triton.runtime.driver")


def raised(error: BaseException, describer: Describer) -> TargetRaised:
    failure = describer.failure(error)
    asked_for_gpu = bool(failure.stack) and failure.stack[-1].module in _GPU_STARTERS
    return TargetRaised(failure, wanted_gpu=asked_for_gpu and not torch.cuda.is_available())


def subject_for(
    target: Callable[..., Any], name: str, calls: Sequence[Call], describer: Describer, emit: Emit
) -> Subject:
    target, was_compiled = entry.uncompiled(target)
    describer = describer.checking(target)
    emit(RootsFound(describer.roots))
    emit(TargetLoaded(name, describer.definition(target), was_compiled))
    return Subject(target, name, calls, describer)


def trace(
    subject: Subject,
    options: CompileOptions,
    emit: Emit,
    *,
    cold: bool = True,
    scratch: str | None = None,
) -> None:
    if version.is_newer_than_tested():
        emit(Unchecked("this torch release", f"{torch.__version__} is newer than any that compilecheck was tested on"))
    with randomness.preserved():
        try:
            _Trace(subject, options, emit).run(cold, scratch)
        except NotTraced:
            emit(RecompileProbe(subject).skipped())


class _Trace:
    def __init__(self, subject: Subject, options: CompileOptions, emit: Emit) -> None:
        self._subject, self._options, self._emit = subject, options, emit
        self._breaks = BreakProbe(subject, options.dynamic, emit)

    def run(self, cold: bool, scratch: str | None) -> None:
        # A lazy build happens once, so it can be seen only before the first real call.
        broken = False
        if cold:
            self._emit(Entered(Phase.COLD_TRACE))
            broken = self._breaks.search(warm=False)

        references = run_references(self._subject, self._subject.calls, self._emit)
        if references is None:
            return
        first = self._options.backends[0]
        self._emit(Entered(Phase.COMPILED, first))
        refusal = RecompileProbe(self._subject).admission(first)
        # An earlier compile that met these breaks may have marked the frame; that is no further cause.
        if refusal and not (broken and isinstance(refusal, FrameSkipped)):
            self._emit(refusal)
        if broken:
            self._breaks.search(warm=True)
        if not (broken or refusal):
            with isolation.fresh_graph_caches(scratch):
                self._look_closer(list(self._run_backends(references)))
        if not self._options.quick:
            self._emit(Entered(Phase.AUDIT))
            for event in take_census(self._subject, has_breaks=self._breaks.found_any):
                self._emit(event)

    def _run_backends(self, references: list[Observation]) -> Iterator[BackendProbe]:
        for backend in self._options.backends:
            self._emit(Entered(Phase.COMPILED, backend))
            probe = BackendProbe(backend, self._subject, references, self._options, self._breaks, self._emit)
            if not probe.run():
                return
            yield probe

    def _look_closer(self, probes: list[BackendProbe]) -> None:
        if self._options.quick:
            return
        self._emit(Entered(Phase.AUDIT))
        if not any(probe.differed for probe in probes):
            for round_, probe in enumerate(probes):
                probe.try_new_values(round_)
        if first := next((probe for probe in probes if probe.differed), None):
            first.locate_difference()


def run_references(subject: Subject, calls: Sequence[Call], emit: Emit) -> list[Observation] | None:
    """`None` if the target raises, which has then been reported."""
    emit(Entered(Phase.REFERENCE))
    references = []
    for call in calls:
        try:
            references.append(run_uncompiled(subject, call).without_large_values())
        except (Exception, SystemExit) as error:
            if not came_from_target(error):
                raise
            emit(raised(error, subject.describer))
            return None
    if error_in_backward := next((seen.backward_error for seen in references if seen.backward_error), None):
        emit(Unchecked("gradients", f"backward raises uncompiled too ({summary(error_in_backward)})"))
    return references
