"""Compiling and running the target under one backend, against the uncompiled reference."""

import contextlib
import functools
import time
from dataclasses import dataclass, replace

import torch

from .._torch import custom_ops, entry, errors, isolation
from .._torch.dry_run import NotTraced
from .._torch.recompiles import RecompileLog
from .._torch.watch import Watch
from ..model.events import BackendRaised, BackendRan, Differed, Emit, Unchecked
from ..model.request import CompileOptions
from .audit.variations import with_new_values
from .breaks import BreakProbe
from .calls import Call
from .compare import Difference, Precision, coarsest, differences
from .divergence import first_divergence
from .literals import as_arguments
from .recompiles import RecompileProbe
from .subject import Observation, Subject, came_from_target

_CALLS_BEFORE_CUDA_GRAPHS_REPLAY = 2
_MOST_UNSTABLE_LISTED = 3


def run_uncompiled(subject: Subject, call: Call, *, jitter: float = 0.0) -> Observation:
    # Functions that the target compiles itself run as plain Python too.
    with torch.compiler.set_stance("force_eager"):
        return subject.observe(subject.target, call, jitter=jitter)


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
        self._comparing, self._compared = True, True
        self._unstable: set[str] = set()
        self._differing: tuple[Call, Precision] | None = None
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
        self.emit(BackendRan(self.backend, seconds, self._watch.graphs, backward, self._compared))
        return True

    def try_new_values(self, round_: int) -> None:
        """Other values and another seed. The compiled call goes first: an uncompiled one might refresh stale state."""
        if not self._comparing:
            return
        example = self.subject.calls[-1]
        call = replace(example, change=functools.partial(with_new_values, round_=round_), seed=example.seed + 1)
        try:
            with isolation.fresh_dynamo(), isolation.quiet():
                self.subject.observe(self._compiled, example)
                seen = self.subject.observe(self._compiled, call)
            reference = run_uncompiled(self.subject, call)
        except Exception:
            return  # the values do not suit it
        self._compare(call, reference, seen)

    def locate_difference(self) -> None:
        if self._differing is None or not custom_ops.foreign_ops():
            return
        call, precision = self._differing
        calls = [self.subject.calls[0], call]
        with contextlib.suppress(Exception):  # the finding stands without it
            found = first_divergence(self.subject, calls, self.backend, self.options.dynamic, precision)
            if found:
                self.emit(found)

    @property
    def differed(self) -> bool:
        return self._differing is not None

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
        if self._comparing:
            self.references[index] = self._compare(call, reference, seen).without_large_values()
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

    def _compare(self, call: Call, reference: Observation, seen: Observation) -> Observation:
        """Returns the reference for the next time."""
        if not reference.is_whole:
            if not (rerun := self._run_again(call)):
                return reference
            reference = rerun
        precision = coarsest(self._watch.dtypes, reference.values)
        found = [one for one in differences(reference, seen, precision) if one.what not in self._unstable]
        if not found:
            return reference
        # Dynamo turns NumPy's generator into torch's, and inductor may reorder the draws.
        if "numpy" in reference.generators_used or (reference.generators_used and self.backend == "inductor"):
            self._cannot_compare("compiled code draws other random numbers")
            return reference

        # Before the compiler is blamed, the uncompiled target has to agree with itself.
        if not (again := self._run_again(call)):
            return reference
        if not differences(again, seen, precision):
            return again  # its first call was special
        unstable = {one.what for one in differences(reference, again, precision)}
        for what in sorted(unstable - self._unstable)[:_MOST_UNSTABLE_LISTED]:
            self.emit(Unchecked(what, "two uncompiled runs with the same seed give different values"))
            self._compared = False
        self._unstable |= unstable
        found = [one for one in found if one.what not in unstable]
        if not found:
            return reference
        if self.backend == "inductor" and self._moves_as_much_from_rounding(call, reference, found, precision):
            self._cannot_compare("a rounding error in the inputs changes them as much")
            return reference
        first = self.subject.calls[0]
        calls = [first] if call is first else [first, call.made()]
        spelled = tuple(as_arguments(self.subject.named_arguments(one), one.kwargs) for one in calls)
        self.emit(Differed(self.backend, found[0].what, found[0].detail, spelled, varied=bool(call.change)))
        self._comparing, self._differing = False, (call, precision)
        return reference

    def _run_again(self, call: Call) -> Observation | None:
        try:
            if call.change:  # a kernel may remember its last call, which for the compiled one was the example
                run_uncompiled(self.subject, self.subject.calls[-1])
            return run_uncompiled(self.subject, call)
        except Exception:
            self._cannot_compare("the target cannot be called again uncompiled")
            return None

    def _moves_as_much_from_rounding(
        self, call: Call, reference: Observation, found: list[Difference], precision: Precision
    ) -> bool:
        """True of `argmax` on a near tie, `round` on a boundary, and sums that cancel."""
        try:
            shaken = run_uncompiled(self.subject, call, jitter=2 * precision.epsilon)
        except Exception:
            return False
        moved = [one for one in differences(reference, shaken, precision) if one.what not in self._unstable]
        return 4 * sum(one.elements for one in moved) >= sum(one.elements for one in found)

    def _cannot_compare(self, reason: str) -> None:
        self.emit(Unchecked("results", reason))
        self._comparing = self._compared = False
