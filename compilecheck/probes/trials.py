"""Runs numbered trials, so that another process can go on after one has crashed."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from .._torch.gpu import gpu_works
from ..model.events import Emit, TrialBegun, TrialsEnded
from ..model.log import log_error


class Trial(NamedTuple):
    run: Callable[[], object] | None
    """It is `None` for a trial that only keeps its number, since another process runs it."""
    what: str = ""


def run_trials(trials: Iterable[Trial], first: int, emit: Emit) -> None:
    """Run the trials from this number on. `TrialsEnded` comes last, unless a trial leaves the GPU unusable."""
    for number, trial in enumerate(trials, 1):
        if number >= first and trial.run:
            emit(TrialBegun(number, trial.what))
            try:
                trial.run()
            except Exception as error:  # after a GPU fault any error can follow, so the trials just stop
                log_error(f"The trial of {trial.what}", error)
                if gpu_works():
                    raise
            if not gpu_works():
                return
    emit(TrialsEnded())
