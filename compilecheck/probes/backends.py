"""Compiling and running the target under one backend, against the uncompiled reference."""

import contextlib
import time
from dataclasses import dataclass

from .._torch import custom_ops, entry, errors, isolation
from .._torch.dry_run import NotTraced
from .._torch.recompiles import RecompileLog
from .._torch.watch import Watch
from ..model.events import BackendRaised, BackendRan, Emit
from ..model.request import CompileOptions
from .agreement import Agreement, run_uncompiled, with_other_values
from .breaks import BreakProbe
from .calls import Call
from .divergence import first_divergence
from .recompiles import RecompileProbe
from .subject import Observation, Subject, came_from_target

_CALLS_BEFORE_CUDA_GRAPHS_REPLAY = 2


class _Stopped(Exception):
    """The backend failed, and that has been reported."""


@dataclass
class BackendProbe:
    backend: str
    subject: Subject
    references: list[Observation]
    options: CompileOptions
    breaks: BreakProbe
    emit: Emit

    def run(self) -> bool:
        """Whether it compiled and ran, so that the later backends stand a chance."""
        self._watch, self._log = Watch(), RecompileLog()
        self._agreement = Agreement(self.backend, self.subject, self.emit)
        mode = self.options.mode if self.backend == "inductor" else None
        began = time.perf_counter()
        try:
            with isolation.fresh_dynamo():
                self._compiled = entry.compile_apart(
                    self.subject.target, backend=self.backend, dynamic=self.options.dynamic, mode=mode
                )
                for index in range(len(self.subject.calls)):
                    self._call(index)
                self._repeat_last_call(at_least=_CALLS_BEFORE_CUDA_GRAPHS_REPLAY if mode else 1)
        except _Stopped:
            return False
        backward = any(reference.ran_backward for reference in self.references)
        seconds = round(time.perf_counter() - began, 2)
        self.emit(
            BackendRan(
                self.backend,
                seconds,
                self._watch.graphs,
                backward,
                self._agreement.is_whole,
                self._watch.needs_fullgraph,
            )
        )
        return True

    def try_new_values(self, round_: int) -> None:
        """Other values and another seed. The compiled call goes first: an uncompiled one might refresh stale state."""
        if not self._agreement.is_open:
            return
        example = self.subject.calls[-1]
        call = with_other_values(example, round_)
        try:
            with isolation.fresh_dynamo(), isolation.quiet():
                self.subject.observe(self._compiled, example)
                seen = self.subject.observe(self._compiled, call)
            reference = run_uncompiled(self.subject, call)
        except Exception:
            return  # the values do not suit it
        self._agreement.compare(call, reference, seen, self._watch.dtypes)

    def locate_difference(self) -> None:
        if self._agreement.differing is None or not custom_ops.foreign_ops():
            return
        call, precision = self._agreement.differing
        calls = [self.subject.calls[0], call]
        with contextlib.suppress(Exception):  # the finding stands without it
            found = first_divergence(self.subject, calls, self.backend, self.options.dynamic, precision)
            if found:
                self.emit(found)

    @property
    def differed(self) -> bool:
        return self._agreement.differing is not None

    def _repeat_last_call(self, at_least: int) -> None:
        """State that changes on every call recompiles with the same inputs, until the limit stops it."""
        repeats, recompiled = 0, False
        while recompiled or repeats < at_least:
            recompiled = self._call(-1)
            repeats += 1

    def _call(self, index: int) -> bool:
        """Returns whether the call was compiled anew."""
        call, reference = self.subject.calls[index], self.references[index]
        probe = RecompileProbe(self.subject)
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
                self._report_failure(error, call)
            raise _Stopped from None
        if self._report_recompiles(probe, call):
            raise _Stopped
        if seen.backward_error and not reference.backward_error:
            self._report_raised(seen.backward_error, backward=True)
            raise _Stopped
        if self._agreement.is_open:
            reference = self._agreement.compare(call, reference, seen, self._watch.dtypes)
            self.references[index] = reference.without_large_values()
        return any(entry.is_our_entry(recompile.code) for recompile in self._log.entries)

    def _report_recompiles(self, probe: RecompileProbe, call: Call) -> bool:
        for event in probe.events(self.backend, self._log.entries, call, self._watch):
            self.emit(event)
        return any(recompile.limit is not None for recompile in self._log.entries)

    def _report_failure(self, error: BaseException, call: Call) -> None:
        if found := self._watch.explain(error):
            self.breaks.search_behind(found, self._watch, call)
        else:
            self._report_raised(error, backward=False)

    def _report_raised(self, error: BaseException, *, backward: bool) -> None:
        cause = errors.root_cause(error)
        compiling = self._watch.backend_raised or errors.is_from_compiler(error)
        devices = tuple(sorted(self._watch.devices))
        self.emit(BackendRaised(self.backend, self.subject.describer.failure(cause), compiling, backward, devices))
