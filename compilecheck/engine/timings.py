"""From the rounds to what can honestly be said of them."""

import math
import statistics
from collections.abc import Sequence

from ..model.events import Event, each, last
from ..model.report import Bench, Pace, Timing
from ..model.timings import UNCOMPILED, PeakMeasured, Timed, WarmedUp

_SMALLEST_DIFFERENCE = 0.02
"""Two copies of one program differ by about this much, through where their memory happens to lie."""
_FEWEST_WINS = 0.75
_MOST_CHANCE = 0.01


def summarised(events: Sequence[Event]) -> Bench | None:
    if not (timed := last(events, Timed)):
        return None
    peaks = {one.way: one.bytes for one in each(events, PeakMeasured)}
    compiles = {one.way: one.compile_seconds for one in each(events, WarmedUp)}
    plain = timed.rounds[UNCOMPILED]
    timings = {}
    for way, rounds in timed.rounds.items():
        low, median, high = statistics.quantiles(rounds)
        if way == UNCOMPILED:
            timings[way] = Timing(median, low, high, peaks.get(way))
            continue
        before, pace = statistics.median(plain), pace_of(rounds, plain)
        pays_off = math.ceil(compiles[way] / (before - median)) if pace is Pace.FASTER else None
        timings[way] = Timing(median, low, high, peaks.get(way), compiles[way], pace, before / median, pays_off)
    return Bench(timed.device, timed.backward, len(plain), timings)


def pace_of(rounds: Sequence[float], others: Sequence[float]) -> Pace:
    """Round is held against round, since a machine's drift moves both alike."""
    for pace, quicker, slower in ((Pace.FASTER, rounds, others), (Pace.SLOWER, others, rounds)):
        wins = sum(one < other for one, other in zip(quicker, slower, strict=True))
        chance = 2 * sum(math.comb(len(rounds), count) for count in range(wins, len(rounds) + 1)) / 2 ** len(rounds)
        is_large = statistics.median(slower) > (1 + _SMALLEST_DIFFERENCE) * statistics.median(quicker)
        if is_large and wins >= _FEWEST_WINS * len(rounds) and chance < _MOST_CHANCE:
            return pace
    return Pace.SAME
