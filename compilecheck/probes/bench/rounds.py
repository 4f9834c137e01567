"""Timing several ways in turns, so that a machine whose speed drifts treats them alike."""

import gc
import time
from collections.abc import Sequence

from .ways import Way

_FEWEST_ROUNDS = 12
_ROUNDS_AIMED_AT = 40
_MOST_ROUNDS = 1000


def time_in_turns(ways: Sequence[Way], seconds: float) -> dict[str, tuple[float, ...]]:
    gc.collect()
    gc.freeze()  # or a collection of all that compiling left behind would fall on one of them
    calls = {way: way.calls_in(seconds / _ROUNDS_AIMED_AT / len(ways)) for way in ways}
    rounds: dict[str, list[float]] = {way.name: [] for way in ways}
    deadline = time.perf_counter() + seconds
    for number in range(_MOST_ROUNDS):
        if number >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        first = number % len(ways)
        for way in (*ways[first:], *ways[:first]):
            rounds[way.name].append(way.seconds(calls[way]))
    return {name: tuple(times) for name, times in rounds.items()}
