"""Measures where the time goes. This comes after the timing, which it would disturb."""

import functools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch

from ..._torch import isolation
from ..._torch.costs import cuda_graphs
from ..._torch.costs.allocations import peak_bytes
from ..._torch.costs.op_timer import ops_timed
from ..._torch.gpu import hold_up_stream, synchronize
from ...model.events import Emit, Event, Unchecked
from ...model.timings import CUDA_GRAPHS, Dispatched, EntryTimed, GpuBusy, GraphsReplayed, OpUsed, PeakMeasured, Timed
from ..target.exercise import exercise, summary
from ..trials import Trial, run_trials
from .copies import extra_copies
from .insides import time_inner_ops
from .runners import CompiledRunner, Runner
from .shares import profiled
from .usage import Site, Usage
from .workload import seconds_each
from .writes import left_unwritten

Sites = Mapping[str, Sequence[Site]]
_SECONDS_FOR_DISPATCH = 0.3
_PASSES = 5


def measure_costs(uncompiled: Runner, compiled: Sequence[CompiledRunner], timed: Timed, emit: Emit) -> None:
    workload, usage = uncompiled.workload, Usage(uncompiled.workload.subject.describer)
    main = next((runner for runner in reversed(compiled) if runner.name != CUDA_GRAPHS), compiled[0])
    if error := exercise(workload.subject, workload.call, usage):
        emit(Unchecked("custom ops", f"while its calls are watched, the target raises {summary(error)}"))
    sites = usage.sites
    parts: dict[str, Callable[[], Iterable[Event]]] = {
        "custom ops": lambda: (OpUsed(of_op[0].call) for of_op in sites.values()),
        "the cost of entering compiled code": lambda: _entry(main),
        "dispatch overhead": lambda: _dispatch(main, sites, statistics.median(timed.rounds[main.name])),
        "each op's share of the time": lambda: profiled(main),
        "the GPU's own time": lambda: _gpu_time(main),
        "CUDA graphs": lambda: _replays(compiled[-1]),
        "extra copies": lambda: _copies(main, sites),
        "peak memory": lambda: map(_peak, (uncompiled, *compiled)),
        "torch operations inside ops": lambda: time_inner_ops(workload, sites) if sites else (),
        "declared writes": lambda: left_unwritten(workload, sites),  # last, since it calls kernels with other values
    }

    def measure(what: str) -> None:
        try:
            for event in parts[what]():
                emit(event)
        except Exception as error:  # each measurement runs the target, which may raise anything
            emit(Unchecked(what, f"measuring it raised {summary(error)}"))

    run_trials((Trial(functools.partial(measure, what), what) for what in parts), 0, emit)


def _entry(runner: Runner) -> Iterator[EntryTimed]:
    def smallest(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x)

    tensor = torch.empty(1, device=runner.workload.device)
    with isolation.fresh_dynamo():
        compiled = torch.compile(smallest, backend="inductor" if runner.name == CUDA_GRAPHS else runner.name)
        steps = (functools.partial(function, tensor) for function in (compiled, smallest))
        with_entry, without = (min(seconds_each(step, 100) for _ in range(5)) for step in steps)
    yield EntryTimed(with_entry - without)


def _dispatch(runner: Runner, sites: Sites, typical: float) -> Iterator[Dispatched]:
    """Time each op's dispatch as a share of the compiled call, which stays valid if the machine's speed drifts."""
    with ops_timed(sites) as timers:
        if not timers:
            return
        calls = runner.calls_in(_SECONDS_FOR_DISPATCH / _PASSES)
        passes: dict[str, list[tuple[float, float, float]]] = {name: [] for name in timers}
        for _ in range(_PASSES):
            for timer in timers.values():
                timer.reset()
            scale = typical / runner.seconds(calls) / calls
            for name, timer in timers.items():
                passes[name].append((timer.calls / calls, timer.outside * scale, timer.inside * scale))
    for name, timer in timers.items():
        count, outside, inside = map(statistics.median, zip(*passes[name], strict=True))
        if count >= 1:
            yield Dispatched(sites[name][0].call, round(count), outside / count, inside / count, timer.wrapper)


def _gpu_time(runner: Runner) -> Iterator[GpuBusy]:
    """Time the GPU by holding up the stream until a whole call is queued. A target that syncs gives no figure."""
    if runner.workload.device.type != "cuda":
        return
    lead, times = 3 * runner.seconds() + 0.005, []
    for _ in range(_PASSES):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with runner.steps() as step:
            hold_up_stream(lead)
            start.record()
            step()
            end.record()
            was_ahead = not start.query()
            synchronize()
        times += [start.elapsed_time(end) / 1000] if was_ahead else []
    if times:
        yield GpuBusy(runner.name, min(times))


def _replays(runner: CompiledRunner) -> Iterator[GraphsReplayed]:
    if runner.name == CUDA_GRAPHS:
        with cuda_graphs.replays_noted() as replayed:
            runner.seconds()
        partitions = tuple(dict.fromkeys(runner.schedules.partitions))
        yield GraphsReplayed(len(replayed), tuple(dict.fromkeys(runner.skips)), partitions)


def _copies(runner: CompiledRunner, sites: Sites) -> Iterable[Event]:
    if runner.schedules.error:
        raise runner.schedules.error
    if sites and runner.name != "inductor":
        return [Unchecked("extra copies", "they are read from the code that inductor generates")]
    return extra_copies(runner.schedules.calls, sites, runner.workload.subject.describer)


def _peak(runner: Runner) -> PeakMeasured:
    with runner.steps() as step:
        held = cuda_graphs.bytes_held_by_graphs() if runner.name == CUDA_GRAPHS else 0
        return PeakMeasured(runner.name, held + peak_bytes(step, runner.workload.device))
