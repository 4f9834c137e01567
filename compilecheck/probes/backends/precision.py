"""Finds out whether inductor differs only because it does not round to half precision between fused operations."""

import functools
from collections.abc import Iterator

import torch

from ..._torch import isolation
from ...model.audit import PrecisionMattered
from ...model.events import BackendRaised, Differed, Event, Occasion
from ..target.calls import Call
from .probe import BackendProbe


def blame_precision(failed: BackendProbe, scratch: str | None) -> Iterator[Event]:
    """Compile again with the roundings that uncompiled code makes, and report if the difference goes away."""
    if failed.backend != "inductor" or not failed.dtypes & {torch.float16, torch.bfloat16}:
        return
    with isolation.rounding_as_uncompiled():
        events = failed.events_of(functools.partial(_compare_again, failed.differing_call), scratch)
    if not any(isinstance(event, Differed | BackendRaised) for event in events):
        yield PrecisionMattered()


def _compare_again(call: Call | None, probe: BackendProbe) -> None:
    if probe.run() and call and call.change:
        probe.try_call(call, Occasion.OTHER_VALUES)
