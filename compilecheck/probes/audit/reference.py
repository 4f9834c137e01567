"""Compares the target and its gradients with a plain implementation, and shrinks an input on which they differ."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..._torch import isolation
from ...kernels.randomness import SEED
from ...model.audit import ComparedWithReference, ReferenceDiffered
from ...model.errors import UsageError
from ...model.events import Event, Unchecked
from ...model.kernels import Label, Variation, Varied
from ...values.compare import Difference, differences, is_inexact
from ...values.copying import like, map_tensors
from ...values.spelling import as_arguments
from ...values.tensors import is_plain
from ..target.calls import Call, signature_of
from ..target.exercise import summary
from ..target.observation import Observation, paired
from ..target.subject import Subject, came_from_target
from ..target.variations import smaller_calls

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}


@dataclass(frozen=True)
class Reference:
    function: Callable[..., Any]
    name: str
    source: str
    """This expression gives it in a script."""

    def require_usable(self, subject: Subject) -> None:
        call, signature = subject.calls[0], signature_of(self.function)
        try:
            if signature:
                signature.bind(*call.args, **call.kwargs)
        except TypeError as error:
            raise UsageError(f"the reference `{self.name}` does not take the target's arguments: {error}.") from None
        if isinstance(seen := _observed(subject, self.function, call), BaseException):
            raise UsageError(f"the reference `{self.name}` raises on the example inputs: {summary(seen)}")


class ReferenceCheck:
    def __init__(self, subject: Subject, reference: Reference, is_safe: Callable[[Call], bool]) -> None:
        """Take `is_safe` to tell whether the target's kernels stay inside their tensors on a call."""
        self._subject, self._reference, self._is_safe = subject, reference, is_safe
        self._is_open = True

    def events(self, call: Call, variation: Variation, *, has_ties: bool = False) -> Iterator[Event]:
        if not self._is_open:
            return
        if variation.kind is Varied.SHAPE:  # half precision has too few values to keep a long row free of ties
            call = _untied(call)
            has_ties = any(getattr(value, "itemsize", 0) == 2 for _, value in self._subject.named_inputs(call))
        try:
            found = self._difference(call, has_ties)
        except _Incomparable as reason:
            self._is_open = variation.kind is not Varied.NOTHING
            yield from () if self._is_open else [Unchecked(f"the match with `{self._reference.name}`", str(reason))]
            return
        yield ComparedWithReference(self._reference.name)
        if found:
            self._is_open, (smallest, found) = False, self._shrunk(call, found, has_ties)
            inputs = as_arguments(self._subject.named_arguments(smallest), smallest.kwargs)
            name, source = self._reference.name, self._reference.source
            yield ReferenceDiffered(
                name, source, str(found.what), found.detail, inputs, variation, smallest is not call
            )

    def _shrunk(self, call: Call, found: Difference, has_ties: bool) -> tuple[Call, Difference]:
        """Return the call with one size after another as small as the difference allows."""
        for smaller in smaller_calls(self._subject, call):
            try:
                if self._is_safe(smaller) and (other := self._difference(smaller, has_ties)):
                    return self._shrunk(smaller, other, has_ties)
            except _Incomparable:
                continue
        return call, found

    def _difference(self, call: Call, has_ties: bool) -> Difference | None:
        """Return a difference from the reference, both as it is and in a wider dtype, where it rounds less."""
        subject, reference = self._subject, self._reference.function
        actual, expected = (_observed(subject, function, call) for function in (subject.target, reference))
        if isinstance(actual, BaseException) or isinstance(expected, BaseException):
            raise _Incomparable("one of the two raises")
        if actual.generators_used or expected.generators_used:
            raise _Incomparable("they draw random numbers")
        found = self._differences(call, expected, actual, has_ties)
        if found and isinstance(wide := _observed(subject, reference, _widened(call)), Observation):
            also = {difference.what for difference in self._differences(call, wide, actual, has_ties, casts=True)}
            found = [difference for difference in found if difference.what in also]
        return next(iter(found), None)

    def _differences(
        self, call: Call, expected: Observation, actual: Observation, has_ties: bool, *, casts: bool = False
    ) -> list[Difference]:
        """A tie has several right indices and gradients. Where the reference overflows, it says nothing."""
        inputs = {name for name, _ in self._subject.named_inputs(call)}
        wanted, got = paired(*(dataclasses.replace(seen, afterwards={}) for seen in (expected, actual)))
        excused: dict[object, torch.Tensor] = {}

        def is_compared(what: Label) -> bool:
            value = wanted.get(what)
            is_index = isinstance(value, torch.Tensor) and not is_inexact(value)
            if what in expected.outputs or what in actual.outputs:
                return not (has_ties and is_index)
            is_shared = what.path in inputs or (what in expected.gradients and what in actual.gradients)
            return is_shared and not has_ties

        wanted, got = ({what: value for what, value in seen.items() if is_compared(what)} for seen in (wanted, got))
        for what, value in list(wanted.items()):
            if isinstance(value, torch.Tensor) and is_plain(value) and isinstance(got.get(what), torch.Tensor):
                wanted[what] = value.to(got[what].dtype) if casts else value
                excused[what] = ~wanted[what].isfinite()
        return differences(wanted, got, dataclasses.replace(actual.estimated_tolerance(), excused=excused))


class _Incomparable(Exception):
    pass


def _observed(subject: Subject, function: Callable[..., Any], call: Call) -> Observation | BaseException:
    try:
        with isolation.uncompiled():
            return subject.observe(function, call)
    except Exception as error:
        if not came_from_target(error):
            raise
        return error.with_traceback(None)


def _converted(call: Call, convert: Callable[[torch.Tensor], torch.Tensor]) -> Call:
    def floats(tensor: torch.Tensor) -> torch.Tensor:
        return like(tensor, convert(tensor.detach())) if is_plain(tensor) and tensor.dtype in _WIDER else tensor

    return Call(*map_tensors(floats, (tuple(call.args), dict(call.kwargs))))


def _widened(call: Call) -> Call:
    return _converted(call, lambda tensor: tensor.to(_WIDER[tensor.dtype]))


def _untied(call: Call) -> Call:
    """A larger shape repeats its last elements, and a maximum among equal ones has more than one right gradient."""
    generator = torch.Generator().manual_seed(SEED)
    return _converted(
        call, lambda tensor: tensor * (1 - torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor) / 2)
    )
