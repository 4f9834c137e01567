"""Holding a changed copy to the records of the original."""

import functools
from collections import Counter
from collections.abc import Callable

import torch

from ..._torch import custom_ops, entry, isolation
from ...model.events import Emit
from ...model.request import CompileOptions, ReplayTask, TraceRecordedTask
from ...model.studies import Launched, Replayed
from ..audit.census import Census
from ..audit.exercise import exercise, summary
from ..audit.memory import ZEROS
from ..observation import Observation
from ..subject import Subject
from ..trace import trace
from .records import Record, observed, start_alike, variants_of


def replay(subject: Subject, task: ReplayTask, emit: Emit) -> None:
    start_alike(subject, task.folder)
    variants = variants_of(subject)
    for trial in task.trials:
        emit(_held(task, trial, functools.partial(observed, subject, variants[trial - 1].make(), ZEROS)))


def replay_compiled(subject: Subject, task: ReplayTask, emit: Emit, scratch: str) -> None:
    """The first example, twice, before any uncompiled call has built whatever is lazy."""
    start_alike(subject, task.folder)
    example = subject.calls[0]
    with isolation.fresh_graph_caches(scratch), isolation.fresh_dynamo(), isolation.quiet():
        compiled = entry.compile_apart(subject.target, backend="aot_eager")
        results = [_held(task, 1, functools.partial(subject.observe, compiled, example)) for _ in range(2)]
        for result in results:
            emit(result)
        if any(result.difference for result in results):
            return
        compiled_calls = _ops_called_by(compiled, subject)
    exercise(subject, example, census := Census(), finish=lambda output: None)
    for op, count in census.ops.items():
        emit(Launched(op, count, compiled_calls[op]))


def trace_recorded(
    subject: Subject, task: TraceRecordedTask, options: CompileOptions, emit: Emit, scratch: str
) -> None:
    start_alike(subject, task.folder)
    variants = variants_of(subject)
    calls = [variants[number - 1].make() for number in task.trials]
    trace(Subject(subject.target, subject.name, calls, subject.describer), options, emit, scratch=scratch)


def _ops_called_by(function: Callable[..., object], subject: Subject) -> Counter[str]:
    """By the profiler, since a dispatch mode does not see inside the higher-order ops of a compiled graph."""
    with subject.fresh(subject.calls[0]) as call, torch.autograd.profiler.profile() as profile:
        function(*call.args, **call.kwargs)
    calls = (one for one in profile.function_events if not one.cpu_parent or one.cpu_parent.name != one.name)
    return Counter(one.name for one in calls if "::" in one.name and custom_ops.is_foreign(one.name))


def _held(task: ReplayTask, trial: int, run: Callable[[], Observation]) -> Replayed:
    try:
        seen = run()
    except Exception as error:
        return Replayed(trial, f"it raises {summary(error)}")
    return Replayed(trial, Record.load(task.folder, trial).difference(seen))
