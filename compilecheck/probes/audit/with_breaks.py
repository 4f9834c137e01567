"""Compares the results of a target that has graph breaks, compiled as a program without `fullgraph=True` does."""

from collections.abc import Iterator

import torch

from ..._torch import isolation
from ...model.audit import ComparedWithBreaks
from ...model.events import Differed, Event, Occasion, Unchecked
from ..backends.agreement import Agreement
from ..backends.sequence import run_uncompiled
from ..target.exercise import summary
from ..target.subject import Subject, came_from_target


def compare_with_breaks(subject: Subject, backend: str, dynamic: bool | None) -> Iterator[Event]:
    call, events = subject.calls[0], list[Event]()
    compiled = torch.compile(subject.target, backend=backend, dynamic=dynamic)
    try:
        reference = run_uncompiled(subject, call)
        with isolation.fresh_dynamo(), isolation.fresh_graph_caches(None), isolation.quiet():
            seen = subject.observe(compiled, call)
    except Exception as error:
        if not came_from_target(error):
            raise
        yield Unchecked("results with graph breaks", f"compiled that way, the target raises {summary(error)}")
        return
    if seen.backward_error and not reference.backward_error:
        yield Unchecked("gradients with graph breaks", f"compiled that way, it raises {summary(seen.backward_error)}")
    Agreement(backend, subject, events.append).compare(call, reference, seen, (), Occasion.WITH_BREAKS)
    yield ComparedWithBreaks(backend)
    # A count or a cache may well differ, since the code between the graphs runs as it is.
    yield from (event for event in events if not (isinstance(event, Differed) and event.may_be_deliberate))
