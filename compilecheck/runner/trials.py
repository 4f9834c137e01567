"""Runs a list of numbered trials, and starts a new process after each trial that crashes one."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ..model.events import CheckerFailed, Died, Event, TrialBegun, TrialsEnded, last

_MOST_PROCESSES = 8
_LONGEST = 1e8
Start = Callable[[int, float], list[Event]]
"""Runs the trials from a number on, in a new process, for at most so many seconds."""


@dataclass
class Trials:
    events: list[Event] = field(default_factory=list)
    stopped: list[tuple[TrialBegun | None, list[Event]]] = field(default_factory=list)
    """Holds the trial in which each process ended early, if one had begun, with the events of that process."""
    is_cut_short: bool = False
    """The time or the processes ran out before the last trial."""


def trial_timeout(seconds_for_the_rest: float) -> float:
    """Return the time for a list of trials. A kernel may hang on a shape that it was not written for."""
    return 30 + 10 * seconds_for_the_rest


def run_trials(start: Start, seconds: float) -> Trials:
    trials, first, deadline = Trials(), 0, time.monotonic() + min(seconds, _LONGEST)
    for _ in range(_MOST_PROCESSES):
        trials.events += (events := start(first, max(round(deadline - time.monotonic()), 1)))
        trial, died = last(events, TrialBegun), last(events, Died)
        if last(events, TrialsEnded) or last(events, CheckerFailed):
            return trials
        trials.stopped.append((trial if trial and trial.number else None, events))
        if not (trial and trial.number):
            return trials
        if died and died.out_of_seconds:
            break
        first = trial.number + 1
    trials.is_cut_short = True
    return trials
