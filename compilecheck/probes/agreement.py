"""Whether compiled calls give what uncompiled ones do, and whether a difference is the compiler's doing."""

import functools
from collections.abc import Iterable
from dataclasses import replace

import torch

from ..model.events import Differed, Emit, Unchecked
from .audit.variations import with_new_values
from .calls import Call
from .compare import Difference, Precision, coarsest, differences
from .literals import as_arguments
from .subject import Observation, Subject

_MOST_UNSTABLE_LISTED = 3
_KEEP_ARITHMETIC = ("eager", "aot_eager")


def run_uncompiled(subject: Subject, call: Call, *, jitter: float = 0.0) -> Observation:
    # Functions that the target compiles itself run as plain Python too.
    with torch.compiler.set_stance("force_eager"):
        return subject.observe(subject.target, call, jitter=jitter)


def with_other_values(example: Call, round_: int = 0) -> Call:
    return replace(example, change=functools.partial(with_new_values, round_=round_), seed=example.seed + 1)


class Agreement:
    def __init__(self, backend: str, subject: Subject, emit: Emit) -> None:
        self._backend, self._subject, self._emit = backend, subject, emit
        self._is_generated = backend not in _KEEP_ARITHMETIC
        self._unstable: set[str] = set()
        self.is_open = True
        """Whether another comparison could tell anything."""
        self.is_whole = True
        """Whether every value could be compared."""
        self.differing: tuple[Call, Precision] | None = None

    def compare(
        self, call: Call, reference: Observation, seen: Observation, dtypes: Iterable[torch.dtype]
    ) -> Observation:
        """Returns the reference for the next time. `dtypes` are those that the graphs compute in."""
        if not reference.is_whole:
            if not (rerun := self._run_again(call)):
                return reference
            reference = rerun
        precision = coarsest(dtypes, reference.values)
        found = [one for one in differences(reference, seen, precision) if one.what not in self._unstable]
        if not found:
            return reference
        # Dynamo turns NumPy's generator into torch's, and inductor may reorder the draws.
        if "numpy" in reference.generators_used or (reference.generators_used and self._is_generated):
            self._cannot_compare("compiled code draws other random numbers")
            return reference

        # Before the compiler is blamed, the uncompiled target has to agree with itself.
        if not (again := self._run_again(call)):
            return reference
        if not differences(again, seen, precision):
            return again  # its first call was special
        unstable = {one.what for one in differences(reference, again, precision)}
        for what in sorted(unstable - self._unstable)[:_MOST_UNSTABLE_LISTED]:
            self._emit(Unchecked(what, "two uncompiled runs with the same seed give different values"))
            self.is_whole = False
        self._unstable |= unstable
        found = [one for one in found if one.what not in unstable]
        if not found:
            return reference
        if self._is_generated and self._moves_as_much_from_rounding(call, reference, found, precision):
            self._cannot_compare("a rounding error in the inputs changes them as much")
            return reference
        first = self._subject.calls[0]
        calls = [first] if call is first else [first, call.made()]
        spelled = tuple(as_arguments(self._subject.named_arguments(one), one.kwargs) for one in calls)
        self._emit(Differed(self._backend, found[0].what, found[0].detail, spelled, varied=bool(call.change)))
        self.is_open, self.differing = False, (call, precision)
        return reference

    def _run_again(self, call: Call) -> Observation | None:
        try:
            if call.change:  # a kernel may remember its last call, which for the compiled one was the example
                run_uncompiled(self._subject, self._subject.calls[-1])
            return run_uncompiled(self._subject, call)
        except Exception:
            self._cannot_compare("the target cannot be called again uncompiled")
            return None

    def _moves_as_much_from_rounding(
        self, call: Call, reference: Observation, found: list[Difference], precision: Precision
    ) -> bool:
        """True of `argmax` on a near tie, `round` on a boundary, and sums that cancel."""
        try:
            shaken = run_uncompiled(self._subject, call, jitter=2 * precision.epsilon)
        except Exception:
            return False
        moved = [one for one in differences(reference, shaken, precision) if one.what not in self._unstable]
        return 4 * sum(one.elements for one in moved) >= sum(one.elements for one in found)

    def _cannot_compare(self, reason: str) -> None:
        self._emit(Unchecked("results", reason))
        self.is_open = self.is_whole = False
