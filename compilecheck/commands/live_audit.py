"""Audits a live callable. Trials that cannot corrupt memory run in the caller's process, and the rest in a fork."""

import dataclasses
import functools

import torch

from ..model.events import CheckerFailed, Emit, Event, TrialsEnded, Unchecked, last
from ..model.request import AuditTask
from ..probes.audit.trials import audit
from ..probes.target.describe import survives_fork
from ..probes.target.subject import Subject
from ..runner.forking import run_forked
from .results.problems import why_stopped

_RISKY = "other shapes and flags, dangling pointers and CUDA graphs"


def start_trials(subject: Subject, dynamic: bool | None, task: AuditTask, first: int, seconds: float) -> list[Event]:
    seen: list[Event] = []
    if not first:
        audit(subject, dataclasses.replace(task, risky=False), 0, dynamic, seen.append)
        if last(seen, CheckerFailed):
            return seen
        if not last(seen, TrialsEnded):
            return [*seen, Unchecked("the rest of the audit", why_stopped(seen)), TrialsEnded()]
    if not survives_fork():
        return [*seen, Unchecked(_RISKY, "they need a process of their own, as `trace` has")]
    risky = functools.partial(_in_fork, subject, dataclasses.replace(task, safe=False), first, dynamic)
    return [*(event for event in seen if not isinstance(event, TrialsEnded)), *run_forked(risky, seconds)]


def _in_fork(subject: Subject, task: AuditTask, first: int, dynamic: bool | None, emit: Emit) -> None:
    torch.set_num_threads(1)  # the parent's pool has no threads here
    audit(subject, task, first, dynamic, emit)
