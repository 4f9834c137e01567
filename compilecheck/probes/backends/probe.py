"""Compiles and runs the target under one backend, and compares it with the uncompiled reference."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ..._torch import custom_ops, entry, errors, isolation
from ..._torch.dispatch import Overload
from ..._torch.dry_run import NotTraced
from ..._torch.gpu import gpu_works
from ..._torch.recompiles import RecompileLog
from ..._torch.watch import Watch
from ...model.events import BackendRaised, BackendRan, Emit, Event, Occasion, Unchecked
from ...model.request import CompileOptions
from ...values.snapshots import Snapshot
from ..breaks.search import BreakProbe
from ..target.calls import Call
from ..target.exercise import summary
from ..target.observation import Observation
from ..target.subject import Subject, came_from_target
from .agreement import Agreement, with_other_values
from .divergence import Logs
from .recompiles import RecompileProbe
from .sequence import Sequence, Step, run_uncompiled

_CALLS_BEFORE_CUDA_GRAPHS_REPLAY = 2


class _Stopped(Exception):
    """The backend failed, and that has been reported."""


@dataclass
class BackendProbe:
    backend: str
    subject: Subject
    sequence: Sequence
    options: CompileOptions
    breaks: BreakProbe
    emit: Emit

    def start(self) -> None:
        """Wrap the target in `torch.compile`, and forget what earlier calls have shown."""
        self._watch, self._log = Watch(), RecompileLog()
        self._agreement = Agreement(self.backend, self.subject, self.emit)
        self._left: Snapshot | None = None
        self._ran_backward = self._has_raised = False
        self._mode = self.options.mode if self.backend == "inductor" else None
        self._compiled = entry.compile_apart(
            self.subject.target, backend=self.backend, dynamic=self.options.dynamic, mode=self._mode
        )

    def run(self) -> bool:
        """Return whether the target compiled and ran, so that the later backends are worth trying."""
        began = time.perf_counter()
        try:
            with isolation.fresh_dynamo():
                self.start()
                for index in range(len(self.subject.calls)):
                    self._call(index)
                self._repeat_last_call(at_least=_CALLS_BEFORE_CUDA_GRAPHS_REPLAY if self._mode else 1)
        except _Stopped:
            return False
        seconds = round(time.perf_counter() - began, 2)
        self.emit(
            BackendRan(
                self.backend,
                seconds,
                self._watch.graphs,
                self._ran_backward,
                self._agreement.is_whole,
                self._watch.needs_fullgraph,
            )
        )
        return True

    def events_of(self, experiment: "Callable[[BackendProbe], object]", scratch: str | None) -> list[Event]:
        """Run an experiment on a copy of this probe with empty graph caches, and return its events."""
        events: list[Event] = []
        with isolation.fresh_graph_caches(scratch):
            experiment(replace(self, emit=events.append))
        return events

    def try_new_values(self, round_: int) -> None:
        """Compare a call with other values and another seed."""
        example = self.sequence.step(len(self.subject.calls) - 1).call
        self.try_call(with_other_values(example, round_), Occasion.OTHER_VALUES, after=example)

    def try_call(self, call: Call, occasion: Occasion, after: Call | None = None) -> None:
        """Compare one more call. The compiled call goes first, since an uncompiled one might refresh stale state."""
        if not self._agreement.is_open or self._has_raised:
            return
        with isolation.fresh_dynamo(), isolation.quiet(), self._watch.installed():
            if after:
                self._attempt(lambda: self.subject.observe(self._compiled, after))
            seen = self._attempt(lambda: self.subject.observe(self._compiled, call))
        reference = self._attempt(lambda: run_uncompiled(self.subject, call))
        if isinstance(reference, BaseException):
            self.emit(Unchecked("results on other values", f"on those the target raises {summary(reference)}"))
        elif isinstance(seen, BaseException):
            self._report_failure(seen, call, occasion)
        elif seen.backward_error and not reference.backward_error:
            self._report_raised(seen.backward_error, occasion, backward=True)
        else:
            self._agreement.compare(call, reference, seen, self._watch.dtypes, occasion)

    @staticmethod
    def _attempt(run: Callable[[], Observation]) -> Observation | BaseException:
        try:
            return run()
        except (Exception, SystemExit) as error:
            if not came_from_target(error):
                raise
            return error

    def locate_difference(self) -> None:
        if self._agreement.differing:
            call, tolerance = self._agreement.differing
            logs = Logs(self.subject, [self.sequence.step(0).call, call], self.backend, self.options.dynamic)
            if found := logs.first_divergence(tolerance):
                self.emit(found)

    def find_merged_calls(self) -> bool:
        """Report calls of random ops that the compiler merged. Their results cannot be compared, so count the calls."""
        if not (self._agreement.met_randomness and custom_ops.foreign_ops() and self.backend != "eager"):
            return False
        found = Logs(self.subject, [self.sequence.step(0).call], self.backend, self.options.dynamic).merged_calls()
        if found:
            self.emit(found)
        return found is not None

    def find_redrawn_calls(self) -> None:
        is_in_doubt = self.differed or self._agreement.met_randomness
        if is_in_doubt and self._watch.has_checkpoint and custom_ops.foreign_ops() and self.backend != "eager":
            logs = Logs(self.subject, [self.sequence.step(0).call], self.backend, self.options.dynamic)
            if found := logs.redrawn_in_checkpoint():
                self.emit(found)

    @property
    def exposed_ops(self) -> list[Overload]:
        return list(self._watch.exposed_ops)

    @property
    def dtypes(self) -> set[torch.dtype]:
        return self._watch.dtypes

    @property
    def differing_call(self) -> Call | None:
        return self._agreement.differing[0] if self._agreement.differing else None

    @property
    def differed(self) -> bool:
        return self._agreement.differing is not None

    def _repeat_last_call(self, at_least: int) -> None:
        """Repeat the last call while it recompiles, as it does until the limit if state changes on every call."""
        repeats, recompiled = 0, False
        while recompiled or repeats < at_least:
            recompiled = self._call(len(self.subject.calls) + repeats)
            repeats += 1

    def _call(self, index: int) -> bool:
        """Return whether the call was compiled anew."""
        step, probe = self.sequence.step(index), RecompileProbe(self.subject)
        call, occasion = self._own_call(step), Occasion.IN_SEQUENCE if step.continues else Occasion.EXAMPLE
        self._log.entries.clear()
        try:
            with isolation.quiet(), self._watch.installed(), self._log.installed():
                seen = self.subject.observe(self._compiled, call)
        except NotTraced:
            self.emit(probe.skipped())
            raise _Stopped from None
        except (Exception, SystemExit) as error:
            if not came_from_target(error):
                raise
            if not self._report_recompiles(probe, call):
                self._report_failure(error, call, occasion)
            raise _Stopped from None
        if self._report_recompiles(probe, call):
            raise _Stopped
        if seen.backward_error and not step.reference.backward_error:
            self._report_raised(seen.backward_error, occasion, backward=True)
            raise _Stopped
        self._ran_backward |= step.reference.ran_backward
        if self._agreement.is_open:
            # Under `eager` alone, torch does not restore the generator before it computes a checkpoint again.
            is_last = self.backend == self.options.backends[-1]
            self._agreement.may_redraw |= self.backend == "eager" and self._watch.has_checkpoint and not is_last
            reference = self._agreement.compare(step.call, step.reference, seen, self._watch.dtypes, occasion)
            step.reference = reference.without_large_values()
        self._left = (seen.ending.state if seen.ending else call.state) if step.reference.is_whole else None
        return any(entry.is_our_entry(recompile.code) for recompile in self._log.entries)

    def _own_call(self, step: Step) -> Call:
        """Return the call with the compiled run's own Python numbers, so that a counter it fails to advance shows."""
        if not (step.continues and step.call.state and self._left):
            return step.call
        return replace(step.call, state=step.call.state.with_literals_of(self._left))

    def _report_recompiles(self, probe: RecompileProbe, call: Call) -> bool:
        for event in probe.events(self.backend, self._log.entries, call, self._watch):
            self.emit(event)
        return any(recompile.limit is not None for recompile in self._log.entries)

    def _report_failure(self, error: BaseException, call: Call, occasion: Occasion) -> None:
        self._has_raised = True
        if found := self._watch.explain(error):
            self.breaks.search_behind(found, self._watch, call)
        else:
            self._report_raised(error, occasion, backward=False)

    def _report_raised(self, error: BaseException, occasion: Occasion, *, backward: bool) -> None:
        self._has_raised = True
        cause = errors.root_cause(error)
        compiling = self._watch.backend_raised or errors.is_from_compiler(error)
        devices = tuple(sorted(self._watch.devices))
        self.emit(
            BackendRaised(self.backend, self.subject.describer.failure(cause), compiling, backward, devices, occasion)
        )
        if self.backend != "eager" and gpu_works():
            logs = Logs(self.subject, [self.sequence.step(0).call], self.backend, self.options.dynamic)
            for found in logs.failing_alone(cause):
                self.emit(found)
