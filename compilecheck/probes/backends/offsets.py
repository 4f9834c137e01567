"""Finds out whether torch makes a mutating op write the wrong part of a tensor that starts inside its storage."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ..._torch import exposed_writes
from ..._torch.dispatch import Arguments, Interceptor, Overload, declared_writes
from ...kernels.memory import holds_memory
from ...model.audit import WriteMisplaced
from ...model.code import Frame
from ...model.events import BackendRaised, Differed, Event, Occasion, Unchecked, each
from ...values.walk import tensors_in
from ..target.calls import Call
from ..target.exercise import exercise
from ..target.variations import at_offsets
from .probe import BackendProbe

Experiment = Callable[[BackendProbe], object]


def blame_offsets(failed: BackendProbe, scratch: str | None) -> Iterator[Event]:
    """Report the ops if the difference goes away once they are protected as our own are."""
    if _is_cured(failed, BackendProbe.run, scratch):
        yield _misplaced(failed)


def try_offsets(passed: BackendProbe, scratch: str | None) -> Iterator[Event]:
    """Compile as torch does for a later call, with symbolic sizes and inputs that are slices of larger tensors."""
    if not passed.exposed_ops:
        return
    example = passed.subject.calls[0]
    on_slices = functools.partial(_compare_symbolic, replace(example, change=at_offsets))
    events = passed.events_of(on_slices, scratch)
    if not (differences := _differences(events)):
        if any(isinstance(event, BackendRaised | Unchecked) for event in events):
            yield Unchecked("writes to views when sizes are symbolic", "the target could not be compared that way")
    elif not _is_cured(passed, on_slices, scratch):
        yield from differences
    else:
        on_example = _differences(passed.events_of(functools.partial(_compare_symbolic, example), scratch))
        yield from on_example
        yield _misplaced(passed, needs_slices=not on_example)


def _compare_symbolic(call: Call, probe: BackendProbe) -> None:
    probe.options = replace(probe.options, dynamic=probe.options.dynamic is not False, mode=None)
    probe.start()
    probe.try_call(call, Occasion.AT_OFFSETS)


def _is_cured(probe: BackendProbe, experiment: Experiment, scratch: str | None) -> bool:
    if not probe.exposed_ops:
        return False
    with exposed_writes.protected(probe.exposed_ops):
        events = probe.events_of(experiment, scratch)
    return not _differences(events) and not each(events, BackendRaised)


def _differences(events: list[Event]) -> list[Differed]:
    return [found for found in each(events, Differed) if not found.may_be_deliberate]


def _misplaced(probe: BackendProbe, *, needs_slices: bool = False) -> WriteMisplaced:
    exercise(probe.subject, probe.subject.calls[0], finder := _CallFinder(probe))
    stack = finder.first_on_a_view or finder.first
    return WriteMisplaced(tuple(op.name() for op in probe.exposed_ops), stack, needs_slices)


class _CallFinder(Interceptor):
    """Keeps the stacks of the first call of an exposed op, and of the first that writes at a storage offset."""

    def __init__(self, probe: BackendProbe) -> None:
        super().__init__()
        self._probe = probe
        self.first: tuple[Frame, ...] = ()
        self.first_on_a_view: tuple[Frame, ...] = ()

    def on_custom_op(self, op: Overload, arguments: Arguments) -> Any:
        if op in self._probe.exposed_ops and not self.first_on_a_view:
            stack = self._probe.subject.describer.stack_beneath(exercise.__code__)
            written = tensors_in([arguments[name] for name in declared_writes(op)]).values()
            self.first = self.first or stack
            if any(holds_memory(tensor) and tensor.storage_offset() for tensor in written):
                self.first_on_a_view = stack
        return super().on_custom_op(op, arguments)
