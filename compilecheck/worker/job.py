"""Runs one job on one target."""

import dataclasses
import importlib.util
import os
import sys
from types import ModuleType

import torch

from .._torch import isolation
from .._torch.gpu import gpu_works
from ..adapting import adapt
from ..kernels import randomness
from ..model.audit import AuditWanted
from ..model.code import Roots
from ..model.errors import UsageError
from ..model.events import (
    AuditBegun,
    CheckerFailed,
    Emit,
    Entered,
    Logged,
    Phase,
    Refused,
    RootsFound,
    Started,
    Unchecked,
)
from ..model.fixing import ModulesListed
from ..model.log import forward_log
from ..model.mailbox import Mailbox
from ..model.request import (
    AuditTask,
    BenchTask,
    ExportTask,
    Job,
    ListKernelsTask,
    RecordTask,
    ReplayTask,
    ReproduceTask,
    SampleTask,
    TraceRecordedTask,
    TraceTask,
    ValuesTask,
)
from ..model.targets import parse_reference
from ..probes.audit.reference import Reference
from ..probes.audit.trials import audit
from ..probes.export import export
from ..probes.fix.records import Recorder, replay, replay_compiled, trace_recorded
from ..probes.fix.samples import Capture, sample_kernel
from ..probes.fix.values import ValueLog
from ..probes.survey.listing import listings
from ..probes.survey.loading import RecordedCalls
from ..probes.target import autocast
from ..probes.target.adapted import take_adapted
from ..probes.target.describe import Describer, environment, find_roots
from ..probes.trace import raised, subject_for, trace
from ..probes.trials import run_trials
from . import loading
from .inputs import choose_inputs
from .loading import UserCodeError, how_imported, load_target


def run(mailbox: Mailbox, emit: Emit) -> None:
    job = mailbox.job(Job)
    forward_log(lambda message: emit(Logged(message)))
    describer = Describer(find_roots(job.start))
    emit(Started(environment()))
    emit(RootsFound(describer.roots))
    try:
        _run(job, describer, emit, mailbox.folder)
    except UsageError as error:
        emit(Refused(str(error)))
    except UserCodeError as error:
        emit(raised(error.original, describer))
    except BaseException as error:  # the command reports it as an internal error
        emit(CheckerFailed(describer.failure(error)))


def _run(job: Job, describer: Describer, emit: Emit, scratch: str) -> None:
    randomness.seed_before_start()  # so that example inputs and initial weights repeat
    emit(Entered(Phase.IMPORT))
    has_compilecheck = importlib.util.find_spec("compilecheck") is not None
    if job.copies:
        loading.substitute(job.copies)
    # An instrumented copy calls into these as soon as it is imported.
    values, capture = ValueLog(), Capture(job.task.op if isinstance(job.task, SampleTask) else None)
    folders = set(sys.path)
    if job.worker and torch.cuda.is_available():
        torch.cuda.set_device(job.worker % torch.cuda.device_count())
    if not (recording := job.recording):
        loaded = load_target(parse_reference(job.target, job.start), job.start)
    elif isinstance(job.task, ListKernelsTask):
        run_trials(listings(loading.load_package(recording, job.start), emit), job.first_trial, emit)
        return
    else:
        loaded = loading.load_recorded(recording, job.start)
        describer = describer.checking_package(sys.modules[recording.package])
    emit(how_imported(loaded, [job.start, *(folder for folder in sys.path if folder not in folders)]))
    for package in job.adapt:
        adapt(package)
    emit(Entered(Phase.INPUTS))
    if recording and isinstance(job.task, ReproduceTask):
        _set_modes(job)
        replays = RecordedCalls(recording.package, job.device).replays(loaded.target, recording.files, emit)
        run_trials(replays, job.first_trial, emit)
        return
    calls, chosen = choose_inputs(job, loaded)
    emit(dataclasses.replace(chosen, no_grad=job.no_grad, autocast=job.autocast))
    for reason in recording.left_out if recording else ():
        emit(Unchecked("a recorded call", reason))
    _set_modes(job)
    subject = subject_for(loaded.target, loaded.name, calls, describer, emit, loaded.module)

    subject.is_large = job.is_large
    reference = _reference(job.reference, job.start, loaded.module) if job.reference else None

    def list_modules() -> None:
        if job.copies is not None:
            emit(ModulesListed(has_compilecheck, _loose_modules(describer.roots)))

    match job.task:
        case TraceTask(cold, audits):
            list_modules()
            if reference:
                reference.require_usable(subject)
                emit(AuditWanted(AuditTask(ops_only=job.options.ops_only)))
            task = trace(subject, job.options, emit, cold=cold, scratch=scratch)
            list_modules()  # with what a call has imported
            if task and audits and gpu_works():
                emit(AuditBegun())
                isolation.forget_compiles()
                audit(subject, task, 0, job.options.dynamic, emit, reference)
        case AuditTask():
            audit(subject, job.task, job.first_trial, job.options.dynamic, emit, reference)
        case BenchTask():
            from ..probes.bench.run import bench  # it imports inductor, which other backends do without

            bench(subject, job.options, job.task, emit, scratch)
            emit(take_adapted())
        case ExportTask():
            export(subject, job.task, emit)
        case ValuesTask():
            for event in values.events(subject, lambda: choose_inputs(job, loaded)[0]):
                emit(event)
        case SampleTask():
            sample_kernel(subject, capture, job.first_trial, emit)
        case RecordTask(folder):
            Recorder(subject, folder, emit).run(job.first_trial)
        case ReplayTask(compiled=False):
            replay(subject, job.task, emit)
        case ReplayTask():
            replay_compiled(subject, job.task, emit, scratch)
        case TraceRecordedTask():
            trace_recorded(subject, job.task, job.options, emit, scratch)


def _set_modes(job: Job) -> None:
    if job.no_grad:
        torch.set_grad_enabled(False)
    if job.autocast:
        autocast.turn_on(job.autocast)


def _reference(name: str, start: str, home: ModuleType) -> Reference:
    loaded = load_target(parse_reference(name, start), start)
    file = os.path.abspath(str(getattr(loaded.module, "__file__", "")))
    if file == os.path.abspath(str(getattr(home, "__file__", ""))):
        return Reference(loaded.target, name, f"module.{loaded.name}")
    return Reference(loaded.target, name, f"importlib.import_module({loaded.module.__name__!r}).{loaded.name}")


def _loose_modules(roots: Roots) -> dict[str, str]:
    modules = (vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType)
    files = ((str(module.get("__file__")), str(module.get("__name__"))) for module in modules)
    elsewhere = (*roots.installed, roots.stdlib)
    return {file: name for file, name in files if file.endswith(".py") and not file.startswith(elsewhere)}
