"""Audits a live callable. Trials that cannot corrupt memory run in the caller's process, and the rest in a child."""

import dataclasses
import functools
import os
import pickle
from collections.abc import Callable
from typing import Any

import torch

from ..model.code import Roots
from ..model.events import CheckerFailed, Emit, Event, TrialsEnded, Unchecked, last
from ..model.log import log_error
from ..model.request import AuditTask
from ..probes.audit.trials import audit
from ..probes.target.calls import Call
from ..probes.target.describe import Describer, is_distributed, survives_fork
from ..probes.target.subject import Subject
from ..runner.forking import run_forked, run_spawned
from .results.problems import why_stopped

_RISKY = "other shapes and flags, dangling pointers and CUDA graphs"
_SECONDS_TO_START = 60


def prepare_for_forks() -> None:
    """Start autograd now, if there is no GPU, so that it starts no threads. With those, a fork can run no backward.

    Once Dynamo has traced, a CUDA build of torch 2.16 pretends to have GPUs, and autograd starts a thread for each.
    """
    if not torch.cuda.is_available():
        with torch.inference_mode(False), torch.enable_grad():
            torch.zeros((), device="cpu", requires_grad=True).backward()


def start_trials(subject: Subject, dynamic: bool | None, task: AuditTask, first: int, seconds: float) -> list[Event]:
    seen: list[Event] = []
    if not first:
        audit(subject, dataclasses.replace(task, risky=False), 0, dynamic, seen.append)
        if last(seen, CheckerFailed):
            return seen
        if not last(seen, TrialsEnded):
            return [*seen, Unchecked("the rest of the audit", why_stopped(seen)), TrialsEnded()]
    kept, risky = [event for event in seen if not isinstance(event, TrialsEnded)], dataclasses.replace(task, safe=False)
    if survives_fork():
        return [*kept, *run_forked(functools.partial(_in_fork, subject, risky, first, dynamic), seconds)]
    parts = subject.target, subject.name, subject.calls, subject.describer.roots, torch.is_grad_enabled()
    if is_distributed() or os.name != "posix" or not (work := _pickled(_in_new_process, *parts, risky, first, dynamic)):
        return [*seen, Unchecked(_RISKY, "they need a process of their own, as `trace` has")]
    return [*kept, *run_spawned(work, seconds + _SECONDS_TO_START)]


def _pickled(function: Callable[..., None], *args: object) -> bytes | None:
    try:
        return pickle.dumps(functools.partial(function, *args))
    except Exception as error:  # a lambda, a local class or a handle cannot be pickled, each with its own error
        log_error("Pickling the target", error)
        return None


def _in_new_process(
    target: Callable[..., Any], name: str, calls: list[Call], roots: Roots, has_grad: bool, *rest: Any
) -> None:
    torch.set_grad_enabled(has_grad)
    audit(Subject(target, name, calls, Describer(roots)), *rest)


def _in_fork(subject: Subject, task: AuditTask, first: int, dynamic: bool | None, emit: Emit) -> None:
    torch.set_num_threads(1)  # the parent's pool has no threads here
    audit(subject, task, first, dynamic, emit)
