"""The measurements that say where the time goes. They come after the timing, which they would disturb."""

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
from .insides import run_inside
from .usage import Site, Usage
from .ways import CompiledWay, Way
from .workload import seconds_each
from .writes import left_unwritten

Sites = Mapping[str, Sequence[Site]]
_SECONDS_FOR_DISPATCH = 0.3
_PASSES = 5


def account_for(uncompiled: Way, compiled: Sequence[CompiledWay], timed: Timed, emit: Emit) -> None:
    workload, usage = uncompiled.workload, Usage(uncompiled.workload.subject.describer)
    main = next((way for way in reversed(compiled) if way.name != CUDA_GRAPHS), compiled[0])
    if error := exercise(workload.subject, workload.call, usage):
        emit(Unchecked("custom ops", f"while its calls are watched, the target raises {summary(error)}"))
    sites = usage.sites
    parts: dict[str, Callable[[], Iterable[Event]]] = {
        "custom ops": lambda: (OpUsed(of_op[0].call) for of_op in sites.values()),
        "the cost of entering compiled code": lambda: _entry(main),
        "dispatch overhead": lambda: _dispatch(main, sites, statistics.median(timed.rounds[main.name])),
        "the GPU's own time": lambda: _gpu_time(main),
        "CUDA graphs": lambda: _replays(compiled[-1]),
        "extra copies": lambda: _copies(main, sites),
        "peak memory": lambda: map(_peak, (uncompiled, *compiled)),
        "torch operations inside ops": lambda: run_inside(workload, sites) if sites else (),
        "declared writes": lambda: left_unwritten(workload, sites),  # last, since it calls kernels with other values
    }

    def measure(what: str) -> None:
        try:
            for event in parts[what]():
                emit(event)
        except Exception as error:
            emit(Unchecked(what, f"measuring it raised {summary(error)}"))

    run_trials((Trial(functools.partial(measure, what), what) for what in parts), 0, emit)


def _entry(way: Way) -> Iterator[EntryTimed]:
    def smallest(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x)

    tensor = torch.empty(1, device=way.workload.device)
    with isolation.fresh_dynamo():
        compiled = torch.compile(smallest, backend="inductor" if way.name == CUDA_GRAPHS else way.name)
        steps = (functools.partial(function, tensor) for function in (compiled, smallest))
        with_entry, without = (min(seconds_each(step, 100) for _ in range(5)) for step in steps)
    yield EntryTimed(with_entry - without)


def _dispatch(way: Way, sites: Sites, typical: float) -> Iterator[Dispatched]:
    """Within the compiled target, as shares of its call: those hold when the machine's speed has drifted since."""
    with ops_timed(sites) as timers:
        if not timers:
            return
        calls = way.calls_in(_SECONDS_FOR_DISPATCH / _PASSES)
        passes: dict[str, list[tuple[float, float, float]]] = {name: [] for name in timers}
        for _ in range(_PASSES):
            for timer in timers.values():
                timer.reset()
            scale = typical / way.seconds(calls) / calls
            for name, timer in timers.items():
                passes[name].append((timer.calls / calls, timer.outside * scale, timer.inside * scale))
    for name, timer in timers.items():
        count, outside, inside = map(statistics.median, zip(*passes[name], strict=True))
        if count >= 1:
            yield Dispatched(sites[name][0].call, round(count), outside / count, inside / count, timer.wrapper)


def _gpu_time(way: Way) -> Iterator[GpuBusy]:
    """The stream is held up until the host has queued a whole call. A target that waits for the GPU gives no figure."""
    if way.workload.device.type != "cuda":
        return
    lead, times = 3 * way.seconds() + 0.005, []
    for _ in range(_PASSES):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with way.steps() as step:
            hold_up_stream(lead)
            start.record()
            step()
            end.record()
            was_ahead = not start.query()
            synchronize()
        times += [start.elapsed_time(end) / 1000] if was_ahead else []
    if times:
        yield GpuBusy(way.name, min(times))


def _replays(way: CompiledWay) -> Iterator[GraphsReplayed]:
    if way.name == CUDA_GRAPHS:
        with cuda_graphs.replays_noted() as replayed:
            way.seconds()
        partitions = tuple(dict.fromkeys(way.schedules.partitions))
        yield GraphsReplayed(len(replayed), tuple(dict.fromkeys(way.skips)), partitions)


def _copies(way: CompiledWay, sites: Sites) -> Iterable[Event]:
    if way.schedules.error:
        raise way.schedules.error
    if sites and way.name != "inductor":
        return [Unchecked("extra copies", "they are read from the code that inductor generates")]
    return extra_copies(way.schedules.calls, sites, way.workload.subject.describer)


def _peak(way: Way) -> PeakMeasured:
    with way.steps() as step:
        held = cuda_graphs.bytes_held_by_graphs() if way.name == CUDA_GRAPHS else 0
        return PeakMeasured(way.name, held + peak_bytes(step, way.workload.device))
