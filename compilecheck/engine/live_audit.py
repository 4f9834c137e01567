"""The audit of a live callable: what cannot corrupt memory runs in the caller's process, and the rest in a fork."""

import dataclasses
import functools

import torch

from ..model.audit import AuditEnded
from ..model.events import CheckerFailed, Emit, Event, Unchecked, last
from ..model.request import AuditPart
from ..probes.audit.trials import audit
from ..probes.interpreter import survives_fork
from ..probes.subject import Subject
from ..runner.forking import run_forked
from .audit import why_stopped

_RISKY = "other shapes and flags, dangling pointers and CUDA graphs"


def run_trials(subject: Subject, dynamic: bool | None, part: AuditPart, seconds: float) -> list[Event]:
    seen: list[Event] = []
    if not part.first:
        audit(subject, dataclasses.replace(part, risky=False), dynamic, seen.append)
        if last(seen, CheckerFailed):
            return seen
        if not last(seen, AuditEnded):
            return [*seen, Unchecked("the rest of the audit", why_stopped(seen)), AuditEnded()]
    if not survives_fork():
        return [*seen, Unchecked(_RISKY, "they need a process of their own, as `trace` has")]
    risky = functools.partial(_in_fork, subject, dataclasses.replace(part, safe=False), dynamic)
    return [*(event for event in seen if not isinstance(event, AuditEnded)), *run_forked(risky, seconds)]


def _in_fork(subject: Subject, part: AuditPart, dynamic: bool | None, emit: Emit) -> None:
    torch.set_num_threads(1)  # the parent's pool has no threads here
    audit(subject, part, dynamic, emit)
