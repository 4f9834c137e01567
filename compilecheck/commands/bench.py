"""Implements `bench`, which times a target and says what can be told from the rounds."""

import dataclasses
import math
import statistics
from collections.abc import Iterator, Sequence

from ..model.events import (
    BackendRaised,
    BackendRan,
    CheckerFailed,
    Died,
    Entered,
    Event,
    Phase,
    TrialBegun,
    Unchecked,
    each,
    last,
)
from ..model.phrases import counted, duration
from ..model.report import Bench, Pace, Report, Result, Timing
from ..model.request import BenchTask, Job, Limits
from ..model.timings import CUDA_GRAPHS, UNCOMPILED, CaptureFailed, EntryTimed, PeakMeasured, Profiled, Timed, WarmedUp
from ..settings.policy import Policy
from .results.problems import why_stopped
from .trace import Progress, Tracer, tracer_for

_NOTICEABLE = 0.1
_SMALLEST_DIFFERENCE = 0.02
"""Two copies of one program differ by about this much, through where their memory happens to lie."""
_MOST_OPS, _SMALLEST_SHARE = 5, 0.01
_FEWEST_WINS = 0.75
_MOST_CHANCE = 0.01


def bench(job: Job, python: str | None, limits: Limits, policy: Policy, progress: Progress) -> Report:
    with tracer_for([job], python, limits, policy, progress, is_timed=True) as tracer:
        result, _ = bench_with(tracer, tracer.with_calls_that_replay(job))
    return Report("bench", tracer.environment, (result,))


def bench_with(tracer: Tracer, job: Job) -> tuple[Result, list[Event]]:
    assert isinstance(job.task, BenchTask)
    events = tracer.observe(job)
    if failure := _failed_capture(events):
        plan = dataclasses.replace(job.task, cuda_graphs=False)
        events = [*tracer.observe(dataclasses.replace(job, task=plan)), failure]
    events = _with_timing_kept(events)
    return with_timings(tracer.judged(job, events), events), events


def with_timings(result: Result, events: Sequence[Event]) -> Result:
    timed = summarised(events)
    return dataclasses.replace(result, bench=timed, notes=(*result.notes, *_notes(events, timed)))


def _failed_capture(events: Sequence[Event]) -> CaptureFailed | None:
    died = last(events, Died)
    if died and died.status is not None and last(events, Entered) == Entered(Phase.COMPILED, CUDA_GRAPHS):
        return last(events, CaptureFailed) or CaptureFailed(why_stopped(events), died.stack)
    return last(events, CaptureFailed)


def _with_timing_kept(events: list[Event]) -> list[Event]:
    if Entered(Phase.ACCOUNTING) not in events or not (last(events, Died) or last(events, CheckerFailed)):
        return events
    part = last(events, TrialBegun)
    gap = Unchecked(f"{part.what}, and what is measured after that" if part else "costs", why_stopped(events))
    return [*(event for event in events if not isinstance(event, Died | CheckerFailed)), gap]


def _notes(events: Sequence[Event], timed: Bench | None) -> Iterator[str]:
    if last(events, BackendRaised):
        yield "`trace` looks for the cause. If it lies in a backward pass that you do not need, pass --no-grad."
    warmed = next((event for event in reversed(each(events, WarmedUp)) if event.way != CUDA_GRAPHS), None)
    if not (warmed and timed):
        return
    graphs = each(events, BackendRan)[0].graphs
    if warmed.breaks:
        compiled_part = f"in {counted(graphs, 'graph')}" if graphs else "with nothing compiled"
        yield f"It has graph breaks, and was timed as it is, {compiled_part}. `trace` names each cause."
    elif not graphs:
        yield "Dynamo compiled nothing, so both runs are of the same code. `trace` says why."
    if warmed.gave_up:
        yield "It reached the recompile limit, so part of it ran uncompiled. `trace` says why."
    entry, timing = last(events, EntryTimed), timed.timings.get(warmed.way)
    if entry and timing and timing.pace is not Pace.FASTER and graphs * entry.seconds > _NOTICEABLE * timing.median:
        yield (
            f"Entering any compiled graph costs at least {duration(entry.seconds)} here. Inside a larger compiled "
            "function, that is paid once for the whole."
        )


def summarised(events: Sequence[Event]) -> Bench | None:
    if not (timed := last(events, Timed)):
        return None
    peaks = {peak.way: peak.bytes for peak in each(events, PeakMeasured)}
    compiles = {warmed.way: warmed.compile_seconds for warmed in each(events, WarmedUp)}
    plain = timed.rounds[UNCOMPILED]
    timings = {}
    for way, rounds in timed.rounds.items():
        low, median, high = statistics.quantiles(rounds)
        if way == UNCOMPILED:
            timings[way] = Timing(median, low, high, peaks.get(way))
            continue
        before, pace = statistics.median(plain), pace_of(rounds, plain)
        pays_off = math.ceil(compiles[way] / (before - median)) if pace is Pace.FASTER else None
        timings[way] = Timing(median, low, high, peaks.get(way), compiles[way], pace, before / median, pays_off)
    profiled = last(events, Profiled)
    largest = sorted(profiled.shares.items(), key=lambda pair: -pair[1])[:_MOST_OPS] if profiled else []
    shares = {op: round(share, 3) for op, share in largest if share >= _SMALLEST_SHARE}
    return Bench(timed.device, timed.backward, len(plain), timings, shares)


def pace_of(rounds: Sequence[float], others: Sequence[float]) -> Pace:
    """Return whether `rounds` is faster or slower. Rounds are compared in pairs, since drift moves both alike."""
    for pace, quicker, slower in ((Pace.FASTER, rounds, others), (Pace.SLOWER, others, rounds)):
        wins = sum(quick < other for quick, other in zip(quicker, slower, strict=True))
        chance = 2 * sum(math.comb(len(rounds), count) for count in range(wins, len(rounds) + 1)) / 2 ** len(rounds)
        is_large = statistics.median(slower) > (1 + _SMALLEST_DIFFERENCE) * statistics.median(quicker)
        if is_large and wins >= _FEWEST_WINS * len(rounds) and chance < _MOST_CHANCE:
            return pace
    return Pace.SAME
