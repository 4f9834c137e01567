"""Checks whether compiled calls match uncompiled ones, and whether the compiler is the cause of a difference."""

import functools
from collections.abc import Iterable
from dataclasses import replace

import torch

from ...kernels.randomness import SEED
from ...model.events import Differed, Emit, Occasion, Unchecked
from ...model.kernels import Label
from ...model.phrases import counted
from ...values.compare import Difference, Values, can_compare, elements_of, first_difference
from ...values.copying import kept
from ...values.spelling import as_arguments
from ...values.tolerance import LAST_DIGITS, Tolerance
from ...values.walk import MOST_PARTS
from ..target.calls import Call
from ..target.exercise import summary
from ..target.observation import Observation, differences, differences_in_bookkeeping, paired
from ..target.subject import Subject, came_from_target
from ..target.variations import with_new_values
from .rounding import Rounding
from .sequence import run_uncompiled

_MOST_LISTED = 3
_KEEP_ARITHMETIC = ("eager", "aot_eager")
_UNSTEADY = "two uncompiled runs with the same seed give different values"
_SENSITIVE = "rounding, or memory that nothing has written, changes it as much as compiling does"


def with_other_values(example: Call, round_: int = 0) -> Call:
    return replace(example, change=functools.partial(with_new_values, round_=round_), seed=example.seed + 1)


class Agreement:
    def __init__(self, backend: str, subject: Subject, emit: Emit) -> None:
        self._backend, self._subject, self._emit = backend, subject, emit
        self._unsteady: set[Label] = set()
        self._has_warned = False
        self._excused: tuple[Call, Values] | None = None
        """Rounding explains these results of that call. Measuring it again for a repeated call would take long."""
        self.is_open = True
        """This is true while another comparison could still find something."""
        self.is_whole = True
        """This is true if every value could be compared."""
        self.met_randomness = False
        """A value could not be compared because it is random."""
        self.may_redraw = backend not in _KEEP_ARITHMETIC
        """The backend draws other random numbers even for sound code. Inductor may reorder the draws."""
        self.differing: tuple[Call, Tolerance] | None = None

    def compare(
        self,
        call: Call,
        reference: Observation,
        seen: Observation,
        dtypes: Iterable[torch.dtype],
        occasion: Occasion = Occasion.EXAMPLE,
    ) -> Observation:
        """Return the reference for the next time. `dtypes` are those that the graphs compute in."""
        if not reference.is_whole:
            if not (rerun := self._run_again(call)):
                return reference
            reference = rerun
        self._list_unreadable(reference, seen)
        self._compare_bookkeeping(call, reference, seen, occasion)
        if not (found := self._differences(reference, seen, LAST_DIGITS)):
            return reference
        if "numpy" in reference.generators_used:  # Dynamo turns NumPy's generator into torch's
            self._give_up_on_random_numbers()
            return reference
        if self._is_excused(call, paired(reference, seen)[1]):
            return reference

        # Before the compiler is blamed, the uncompiled target has to agree with itself.
        usual = Tolerance.estimated(reference.afterwards.values(), dtypes)
        if not (again := self._run_again(call)):
            return reference
        if not self._differences(again, seen, LAST_DIGITS):
            return again  # its first call was special
        if not (unsteady := self._differences(reference, again, usual)):
            again = reference  # which frees the memory
        rounding = Rounding(self._subject, call, reference, seen)
        is_measured = rounding.measure([difference.what for difference in found])
        tolerance = Tolerance(excused=rounding.excused) if is_measured else usual
        random = {found.what for found in differences(reference, again, replace(usual, excused=tolerance.excused))}
        wrong = [found for found in self._differences(reference, seen, tolerance) if found.what not in random]
        if not wrong:
            self._list_excused(reference, seen, usual, unsteady)
            if occasion is Occasion.EXAMPLE and seen.without_large_values().is_whole:
                self._excused = call, {what: kept(value) for what, value in paired(reference, seen)[1].items()}
        elif reference.generators_used and self.may_redraw:
            self._give_up_on_random_numbers()
        else:
            self._report(wrong[0], call, occasion)
            self.is_open, self.differing = False, (call, Tolerance.estimated((), dtypes))
        return reference

    def _is_excused(self, call: Call, values: Values) -> bool:
        excused, self._excused = self._excused, None
        return excused is not None and excused[0] is call and not first_difference(excused[1], values, LAST_DIGITS)

    def _differences(self, expected: Observation, actual: Observation, tolerance: Tolerance) -> list[Difference]:
        return [found for found in differences(expected, actual, tolerance) if found.what not in self._unsteady]

    def _compare_bookkeeping(self, call: Call, reference: Observation, seen: Observation, occasion: Occasion) -> None:
        if self._has_warned or not (found := differences_in_bookkeeping(reference, seen)):
            return
        self._has_warned = True
        if again := self._run_again(call):
            unsteady = {difference.what for difference in differences_in_bookkeeping(reference, again)}
            if steady := next((difference for difference in found if difference.what not in unsteady), None):
                self._report(steady, call, occasion, may_be_deliberate=True)

    def _report(self, found: Difference, call: Call, occasion: Occasion, *, may_be_deliberate: bool = False) -> None:
        first = self._subject.calls[0]
        calls = [first] if call is first else [first, call.made()]
        spelled = tuple(as_arguments(self._subject.named_arguments(made), made.kwargs) for made in calls)
        self._emit(Differed(self._backend, str(found.what), found.detail, spelled, occasion, may_be_deliberate))

    def _list_unreadable(self, reference: Observation, seen: Observation) -> None:
        outputs = reference.outputs.items()
        opaque = [what for what, value in outputs if value is not seen.outputs.get(what) and not can_compare(value)]
        self._list(opaque, "it is an object whose content cannot be read")
        self._list(reference.too_large, f"at most {MOST_PARTS:,} parts of nested values are compared")

    def _list_excused(
        self, reference: Observation, seen: Observation, usual: Tolerance, unsteady: list[Difference]
    ) -> None:
        """List each excused difference beyond the usual tolerance as not checked, so that none passes in silence."""
        excused, counts = self._differences(reference, seen, usual), {found.what: found.elements for found in unsteady}
        self._list([found.what for found in excused if found.what in counts], _UNSTEADY)
        self._list([found.what for found in excused if found.what not in counts], _SENSITIVE)
        expected, _ = paired(reference, seen)
        for what, count in counts.items():
            elements = elements_of(expected.get(what))
            self._unsteady.update([what] * (elements is None or 2 * count > elements.numel()))
        self.met_randomness |= bool(unsteady)

    def _list(self, labels: list[Label], reason: str) -> None:
        for what in labels[:_MOST_LISTED]:
            self._emit(Unchecked(str(what), reason))
        if more := len(labels[_MOST_LISTED:]):
            self._emit(Unchecked(counted(more, "more value"), reason))
        self.is_whole &= not labels

    def _run_again(self, call: Call) -> Observation | None:
        try:
            if call.change:  # a kernel may remember its last call, which for the compiled one was the example
                run_uncompiled(self._subject, replace(call, change=None, seed=SEED))
            return run_uncompiled(self._subject, call)
        except Exception as error:
            if not came_from_target(error):
                raise
            self._give_up(f"called again uncompiled, the target raises {summary(error)}")
            return None

    def _give_up_on_random_numbers(self) -> None:
        self.met_randomness = True
        self._give_up("compiled code draws other random numbers")

    def _give_up(self, reason: str) -> None:
        self._emit(Unchecked("results", reason))
        self.is_open = self.is_whole = False
