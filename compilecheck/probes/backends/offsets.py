"""Finds out whether torch makes a mutating op write the wrong part of a tensor that starts inside its storage."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from ..._torch import exposed_writes, isolation
from ...model.audit import WriteMisplaced
from ...model.events import BackendRaised, Differed, Event, Occasion, Unchecked, each
from ..target.calls import Call
from ..target.variations import at_offsets
from .probe import BackendProbe

Experiment = Callable[[BackendProbe], object]


def blame_offsets(failed: BackendProbe, scratch: str | None) -> Iterator[Event]:
    """Report the ops if the difference goes away once they are protected as our own are."""
    if _is_cured(failed, BackendProbe.run, scratch):
        yield WriteMisplaced(_names(failed))


def try_offsets(passed: BackendProbe, scratch: str | None) -> Iterator[Event]:
    """Compile as torch does for a later call, with symbolic sizes and inputs that are slices of larger tensors."""
    if not passed.exposed_ops:
        return
    example = passed.subject.calls[0]
    on_slices = functools.partial(_compare_symbolic, replace(example, change=at_offsets))
    events = _events_of(passed, on_slices, scratch)
    if not (differences := _differences(events)):
        if any(isinstance(event, BackendRaised | Unchecked) for event in events):
            yield Unchecked("writes to views when sizes are symbolic", "the target could not be compared that way")
    elif not _is_cured(passed, on_slices, scratch):
        yield from differences
    else:
        on_example = _differences(_events_of(passed, functools.partial(_compare_symbolic, example), scratch))
        yield from on_example
        yield WriteMisplaced(_names(passed), needs_slices=not on_example)


def _compare_symbolic(call: Call, probe: BackendProbe) -> None:
    probe.options = replace(probe.options, dynamic=probe.options.dynamic is not False, mode=None)
    probe.start()
    probe.try_call(call, Occasion.AT_OFFSETS)


def _is_cured(probe: BackendProbe, experiment: Experiment, scratch: str | None) -> bool:
    if not probe.exposed_ops:
        return False
    with exposed_writes.protected(probe.exposed_ops):
        events = _events_of(probe, experiment, scratch)
    return not _differences(events) and not each(events, BackendRaised)


def _events_of(probe: BackendProbe, experiment: Experiment, scratch: str | None) -> list[Event]:
    events: list[Event] = []
    with isolation.fresh_graph_caches(scratch):
        experiment(replace(probe, emit=events.append))
    return events


def _differences(events: list[Event]) -> list[Differed]:
    return [found for found in each(events, Differed) if not found.may_be_deliberate]


def _names(probe: BackendProbe) -> tuple[str, ...]:
    return tuple(op.name() for op in probe.exposed_ops)
