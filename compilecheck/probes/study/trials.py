"""Numbered trials, so that another process can go on after one has crashed."""

from collections.abc import Callable, Iterable

from ...model.audit import AuditEnded, TrialBegun
from ...model.events import Emit
from ..subject import gpu_works


def run_trials(trials: Iterable[Callable[[], None]], first: int, emit: Emit) -> None:
    """Ends with `AuditEnded`, unless a trial leaves the GPU unusable."""
    for number, trial in enumerate(trials, 1):
        if number >= first:
            emit(TrialBegun(number, ""))
            try:
                trial()
            except Exception:
                if gpu_works():
                    raise
            if not gpu_works():
                return
    emit(AuditEnded())
