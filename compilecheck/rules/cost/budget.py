"""The time of a compiled call, which each cost is a share of."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ...model.events import Event, last
from ...model.phrases import duration
from ...model.report import Severity
from ...model.timings import CUDA_GRAPHS, UNCOMPILED, GpuBusy, Timed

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
        return cls(ways[-1], statistics.median(timed.rounds[ways[-1]]), busy.seconds if busy else None)

    def exposed(self, host_seconds: float) -> float:
        """The host's time costs nothing while the GPU has work queued."""
        return min(host_seconds, max(self.seconds - (self.gpu_seconds or 0), 0))

    def matters(self, seconds: float) -> bool:
        return seconds >= _SMALLEST_SHARE * self.seconds

    def severity(self, seconds: float) -> Severity:
        return Severity.WARNING if self.matters(seconds) else Severity.NOTE

    def share(self, seconds: float) -> str:
        part = min(seconds / self.seconds, 1)
        return f"{duration(seconds)}, {f'{part:.0%}' if part >= 0.01 else 'under 1%'} of the compiled call"
