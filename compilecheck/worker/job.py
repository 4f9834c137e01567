"""Checking one target."""

import dataclasses
import importlib.util
import sys
from types import ModuleType

import torch

from ..model.code import Roots
from ..model.errors import UsageError
from ..model.events import (
    CheckerFailed,
    Emit,
    Entered,
    Phase,
    Refused,
    RootsFound,
    Started,
)
from ..model.mailbox import Mailbox
from ..model.request import Job
from ..model.studies import Hosted
from ..model.targets import parse_reference
from ..probes import randomness
from ..probes.audit.trials import audit
from ..probes.describe import Describer, find_roots
from ..probes.interpreter import environment
from ..probes.trace import raised, subject_for, trace
from . import copies
from .inputs import choose_inputs
from .loading import UserCodeError, how_imported, load_target


def run(mailbox: Mailbox, emit: Emit) -> None:
    job = mailbox.job(Job)
    describer = Describer(find_roots(job.start))
    emit(Started(environment()))
    emit(RootsFound(describer.roots))
    try:
        _run(job, describer, emit, mailbox.folder)
    except UsageError as error:
        emit(Refused(str(error)))
    except UserCodeError as error:
        emit(raised(error.original, describer))
    except BaseException as error:
        emit(CheckerFailed(describer.failure(error)))


def _run(job: Job, describer: Describer, emit: Emit, scratch: str) -> None:
    randomness.seed_before_start()  # so that example inputs and initial weights repeat
    emit(Entered(Phase.IMPORT))
    has_compilecheck = importlib.util.find_spec("compilecheck") is not None
    if job.copies:
        copies.substitute(job.copies)
    student = None
    if job.study:
        from .studying import Student

        student = Student(job.study, job.options, emit, scratch)
    folders = set(sys.path)
    loaded = load_target(parse_reference(job.target, job.start), job.start)
    emit(how_imported(loaded, [job.start, *(folder for folder in sys.path if folder not in folders)]))
    emit(Entered(Phase.INPUTS))
    calls, chosen = choose_inputs(job, loaded)
    emit(dataclasses.replace(chosen, no_grad=job.no_grad))
    if job.no_grad:
        torch.set_grad_enabled(False)
    subject = subject_for(loaded.target, loaded.name, calls, describer, emit)

    def list_modules() -> None:
        if job.for_fix:
            emit(Hosted(has_compilecheck, _loose_modules(describer.roots)))

    if job.audit:
        audit(subject, job.audit, job.options.dynamic, emit)
    elif student:
        student.run(subject, lambda: choose_inputs(job, loaded)[0])
    elif job.bench:
        from ..probes.bench.run import bench

        bench(subject, job.options, job.bench, emit, scratch)
    else:
        list_modules()
        trace(subject, job.options, emit, cold=job.cold, scratch=scratch)
        list_modules()  # with what a call has imported


def _loose_modules(roots: Roots) -> dict[str, str]:
    modules = (vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType)
    files = ((str(module.get("__file__")), str(module.get("__name__"))) for module in modules)
    elsewhere = (*roots.installed, roots.stdlib)
    return {file: name for file, name in files if file.endswith(".py") and not file.startswith(elsewhere)}
