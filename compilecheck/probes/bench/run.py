"""Runs the `bench` probes in order."""

import gc
import time
from collections.abc import Sequence

import torch

from ..._torch import errors, isolation
from ...model.events import BackendRaised, Emit, Entered, Phase, Unchecked
from ...model.phrases import counted
from ...model.request import BenchTask, CompileOptions
from ...model.timings import CUDA_GRAPHS, UNCOMPILED, CaptureFailed, Timed
from ..target.exercise import summary
from ..target.observation import Observation
from ..target.subject import Subject
from ..trace import raised, run_references
from .costs import measure_costs
from .runners import CompiledRunner, Runner
from .workload import Workload

_FEWEST_ROUNDS = 12
_ROUNDS_AIMED_AT = 40
_MOST_ROUNDS = 1000


def bench(subject: Subject, options: CompileOptions, plan: BenchTask, emit: Emit, scratch: str | None) -> None:
    with (
        isolation.quiet(),
        isolation.fresh_graph_caches(scratch, same_random_numbers=False),
    ):
        if not (references := run_references(subject, subject.calls[:1], emit)):
            return
        try:
            workload = Workload(subject, references[0])
        except Exception as error:  # this calls the target a second time, which may raise anything
            emit(raised(error, subject.describer))
            return
        if len(subject.calls) > 1:
            emit(Unchecked("the other example calls", "only the first is timed"))
        names = [*options.backends, *_cuda_graph_names(workload, options, plan, emit)]
        if not (compiled := _compile_each(names, workload, options, references[0], emit)):
            return
        runners = [Runner(UNCOMPILED, subject.target, workload), *compiled]
        emit(Entered(Phase.TIMING))
        try:
            rounds = time_in_turns(runners, plan.seconds)
        except Exception as error:  # the target may raise anything
            emit(raised(error, subject.describer))
            return
        emit(timed := Timed(_described(workload.device), workload.has_backward, rounds))
        emit(Entered(Phase.ACCOUNTING))
        measure_costs(runners[0], compiled, timed, emit)


def _cuda_graph_names(workload: Workload, options: CompileOptions, plan: BenchTask, emit: Emit) -> list[str]:
    if not plan.cuda_graphs or "inductor" not in options.backends:
        return []
    if workload.device.type == "cuda":
        return [CUDA_GRAPHS]
    emit(Unchecked("CUDA graphs", "the target runs on the CPU" if torch.cuda.is_available() else "no GPU"))
    return []


def _compile_each(
    names: list[str], workload: Workload, options: CompileOptions, reference: Observation, emit: Emit
) -> list[CompiledRunner]:
    """Compile the target under each name, and return the runners whose results are right."""
    runners = []
    for name in names:
        emit(Entered(Phase.COMPILED, name))
        runner = CompiledRunner(name, workload, options)
        try:
            if runner.prepare(reference, emit):
                runners.append(runner)
        except (Exception, SystemExit) as error:  # the target or the compiler may raise anything
            describer, watch = workload.subject.describer, runner.compiles.watch
            if name == CUDA_GRAPHS:
                first = _first_in_chain(error)
                emit(CaptureFailed(summary(first), describer.failure(first).stack))
                return []  # a failed capture leaves CUDA's allocator unusable
            failure = describer.failure(errors.root_cause(error))
            compiling = watch.backend_raised or errors.is_from_compiler(error)
            emit(BackendRaised(name, failure, compiling, False, tuple(sorted(watch.devices))))
            break
    return runners


def _first_in_chain(error: BaseException) -> BaseException:
    """Return the first error of a chain. Ending a failed capture raises again, with a less useful message."""
    return _first_in_chain(error.__context__) if error.__context__ else error


def _described(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    return f"CPU, {counted(torch.get_num_threads(), 'thread')}"


def time_in_turns(runners: Sequence[Runner], seconds: float) -> dict[str, tuple[float, ...]]:
    gc.collect()
    gc.freeze()  # or a collection of all that compiling left behind would fall on one of them
    calls = {runner: runner.calls_in(seconds / _ROUNDS_AIMED_AT / len(runners)) for runner in runners}
    rounds: dict[str, list[float]] = {runner.name: [] for runner in runners}
    deadline = time.perf_counter() + seconds
    for number in range(_MOST_ROUNDS):
        if number >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        first = number % len(runners)
        for runner in (*runners[first:], *runners[:first]):
            rounds[runner.name].append(runner.seconds(calls[runner]))
    return {name: tuple(times) for name, times in rounds.items()}
