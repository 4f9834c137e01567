"""Expresses each cost as a share of the time of a compiled call."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ...model.events import Event, each, last
from ...model.phrases import duration
from ...model.report import Severity
from ...model.timings import CUDA_GRAPHS, UNCOMPILED, GpuBusy, GraphsReplayed, Timed, WarmedUp

_SMALLEST_SHARE = 0.02


@dataclass(frozen=True)
class Budget:
    way: str
    seconds: float
    gpu_seconds: float | None

    @classmethod
    def of(cls, events: Sequence[Event]) -> "Budget | None":
        timed, busy = last(events, Timed), last(events, GpuBusy)
        ways = [way for way in timed.rounds if way not in (UNCOMPILED, CUDA_GRAPHS)] if timed else []
        if not (timed and ways):
            return None
        medians = {way: statistics.median(rounds) for way, rounds in timed.rounds.items()}
        # A call with more launches than the queue holds gives no figure, but a whole replay takes as long.
        gpu_seconds = busy.seconds if busy else medians[CUDA_GRAPHS] if _is_replayed_whole(events) else None
        return cls(ways[-1], medians[ways[-1]], gpu_seconds)

    def exposed(self, host_seconds: float) -> float:
        """Return the part of the host's time that slows the call. It costs nothing while the GPU has work queued."""
        return min(host_seconds, max(self.seconds - (self.gpu_seconds or 0), 0))

    def matters(self, seconds: float) -> bool:
        return seconds >= _SMALLEST_SHARE * self.seconds

    def severity(self, seconds: float) -> Severity:
        return Severity.WARNING if self.matters(seconds) else Severity.NOTE

    def share(self, seconds: float) -> str:
        part = min(seconds / self.seconds, 1)
        return f"{duration(seconds)}, {f'{part:.0%}' if part >= 0.01 else 'under 1%'} of the compiled call"


def _is_replayed_whole(events: Sequence[Event]) -> bool:
    replayed, has_breaks = last(events, GraphsReplayed), any(event.breaks for event in each(events, WarmedUp))
    return bool(replayed and replayed.replays and not (replayed.skips or replayed.partitions or has_breaks))
