"""Shares one process's graphs among tests, so that each is judged as if it had compiled all that it runs.

No graph is dropped, since a test may rely on one. Each remembers its breaks, and a last guard charges them to every
period that runs it.
"""

import dataclasses
import enum
import functools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType

from ..._torch import graph_cache
from ..._torch.call_stack import Stack, stack_above
from ..._torch.graph_cache import AutomaticDynamic, CachedGraph, LastGuard
from ..._torch.observer import CompiledCall, FrameCompiled, FrameOffered, guarded, is_probing
from ..._torch.recompiles import OwnGraphs, recompile_limit
from ...model.events import Compiled, Emit, LimitReached, Recompiled, Switch, Unchecked
from ...model.request import Purpose
from .recording import Recorder, Trace


@dataclass(eq=False)
class _Graph:
    code: CodeType
    number: int
    trace: Trace | None
    """This is unknown for a graph with a break that was made before we listened."""
    is_warmed: bool
    is_past_limit: bool = False
    """Dynamo would have refused it, but for the graphs of other periods not being counted."""


@dataclass(eq=False)
class Period:
    """A period is a stretch of the process's life whose compiles are judged together."""

    recorder: Recorder
    emit: Emit
    purpose: Purpose
    is_checked: bool
    ticks: dict[_Graph, list[LastGuard]] = field(default_factory=dict)
    """These are the graphs that it has made or run, each with what counts its runs."""
    graphs: dict[int, list[_Graph]] = field(default_factory=dict)
    """These are the same graphs in order, by the id of their code."""
    sizes: dict[object, object] = field(default_factory=dict)
    """This keeps what Dynamo has learned of its sizes while a fixture interrupts it."""

    def add(self, graph: _Graph) -> list[LastGuard]:
        graph.is_warmed |= self.purpose is Purpose.WARMING
        self.graphs.setdefault(id(graph.code), []).append(graph)
        return self.ticks.setdefault(graph, [])


class Periods:
    """Listens to Dynamo all the time, on behalf of whichever period is current."""

    def __init__(self, first: Period) -> None:
        self._period = first
        self._uncompiled, self._sizes = UncompiledFrames(), AutomaticDynamic()
        self._restore_sizes: Callable[[], None] = lambda: None
        self._with_extra_graphs: dict[int, CodeType] = {}
        """We have had these compiled more often than Dynamo would have, which must not use up anyone's limit."""
        for code, graphs in graph_cache.frames_seen_so_far():
            if not graphs:
                self._uncompiled.add(code, period=None)
            for cached in graphs:
                self._follow(cached, _Graph(code, cached.number, None if cached.resumes else Trace(code), True))

    def switch_to(self, period: Period) -> None:
        ending = self._period
        ending.recorder.flush()
        self._restore_sizes()
        if ending.purpose is Purpose.WARMING and ending.ticks:
            self._sizes.save([graph.code for graph in list(ending.ticks)])
        is_counting = period.purpose is Purpose.COUNTING
        self._restore_sizes = self._sizes.use_saved(period.sizes) if is_counting else lambda: None
        self._period = period

    def own_graphs(self, code: CodeType) -> OwnGraphs:
        numbers = frozenset(graph.number for graph in self._period.graphs.get(id(code), ()))
        has_extra = id(code) in self._with_extra_graphs
        return OwnGraphs(numbers, count_alone_if_silent=self._period.is_checked, count_alone=has_extra)

    def on_offered(self, offered: FrameOffered) -> None:
        period = self._period
        if self._uncompiled.was_reopened(offered.code):
            self._with_extra_graphs[id(offered.code)] = offered.code
        period.recorder.on_offered(offered)
        skipped = Trace(offered.code, why_skipped=offered.why_skipped) if offered.why_skipped else None
        self._uncompiled.add(offered.code, period, skipped, offered.callback)

    def on_compiled(self, compiled: FrameCompiled) -> None:
        period, code, ticks = self._period, compiled.code, list[LastGuard]()
        if compiled.graph:
            trace = period.recorder.record(dataclasses.replace(compiled, count_runs=ticks.append))
            graph = _Graph(code, compiled.graph.number, trace, False, compiled.is_past_limit)
            period.add(graph).extend(ticks)
            self._follow(compiled.graph, graph)
        else:
            trace = period.recorder.record(compiled)
        if compiled.graph or compiled.raises:
            self._uncompiled.remove(code)
        else:
            self._uncompiled.add(code, period, trace, compiled.callback, recursively=compiled.stops_callees)
        if compiled.is_past_limit:
            self._with_extra_graphs[id(code)] = code

    def on_called(self, call: CompiledCall) -> None:
        period = self._period
        for trace in self._uncompiled.prepare_for(call, period, is_checked=period.is_checked):
            period.recorder.replay(trace, call.stack(), count_runs=lambda tick: None)

    def on_reset(self, code: CodeType) -> None:
        self._uncompiled.remove(code)
        self._with_extra_graphs.pop(id(code), None)
        self._period.graphs.pop(id(code), None)
        self._sizes.forget()

    def on_switched_off(self, switch: Switch) -> None:
        self._period.recorder.on_switched_off(switch)

    def on_own_error(self, error: Exception) -> None:
        self._period.recorder.on_own_error(error)

    def _follow(self, cached: CachedGraph, graph: _Graph) -> None:
        cached.add_last_guard(functools.partial(self._may_run, graph))

    def _may_run(self, graph: _Graph, _variables: object = None) -> bool:
        period = self._period
        if (ticks := period.ticks.get(graph)) is not None:
            for tick in ticks:
                tick()
        elif not is_probing():
            with guarded(self):
                if self._is_hidden(graph, period):
                    self._with_extra_graphs[id(graph.code)] = graph.code
                    return False
                if not graph_cache.is_compiling_a_frame():
                    self._charge(graph, period, stack_above(sys._getframe()))
        return True

    @staticmethod
    def _is_hidden(graph: _Graph, period: Period) -> bool:
        is_another_tests = period.purpose is Purpose.COUNTING and not graph.is_warmed
        return (is_another_tests or (graph.trace is None and period.is_checked)) and graph_cache.may_compile()

    def _charge(self, graph: _Graph, period: Period, stack: Stack) -> None:
        ticks = period.add(graph)
        if graph.trace is None:
            period.emit(Compiled())
            reason = "it has a graph break, but was compiled before a marker started the plugin. Pass --compilecheck"
            period.emit(Unchecked(f"`{graph.code.co_name}`", reason))
            return
        period.recorder.replay(graph.trace, stack, ticks.append)
        *earlier, _ = period.graphs[id(graph.code)]
        if earlier and not graph.is_warmed:
            self._charge_recompile(graph, earlier, period)

    @staticmethod
    def _charge_recompile(graph: _Graph, earlier: list[_Graph], period: Period) -> None:
        """Report the recompile that the period would have needed for this graph, had it run alone."""
        traces = (sibling.trace for sibling in (graph, *earlier) if sibling.trace)
        recompiled: Recompiled | None = next((trace.recompiled for trace in traces if trace.recompiled), None)
        if recompiled is None:
            return
        limit = recompile_limit()
        if len(earlier) >= limit and any(sibling.is_past_limit for sibling in (graph, *earlier)):
            period.emit(LimitReached(None, recompiled.frame, limit, recompiled.guard, silent=True))
        else:
            period.emit(recompiled)


class _State(enum.Enum):
    AS_DYNAMO_LEFT_IT = enum.auto()
    REOPENED = enum.auto()
    CLOSED_AGAIN = enum.auto()


@dataclass
class _Frame:
    code: CodeType
    period: object
    """This is the last period that was charged with it."""
    trace: Trace | None
    recursively: bool
    callbacks: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)
    """Each `torch.compile` has one, so they tell under which compiled functions the frame has run."""
    state: _State = _State.AS_DYNAMO_LEFT_IT


class UncompiledFrames:
    def __init__(self) -> None:
        self._frames: dict[int, _Frame] = {}
        self._prepared_for: tuple[object, bool] | None = None

    def add(
        self,
        code: CodeType,
        period: object,
        trace: Trace | None = None,
        callback: object = None,
        *,
        recursively: bool = False,
    ) -> None:
        frame = _Frame(code, period, trace, recursively)
        if earlier := self._frames.get(id(code)):
            frame.callbacks = earlier.callbacks
        if callback is not None:
            frame.callbacks.add(callback)
        self._frames[id(code)] = frame

    def remove(self, code: CodeType) -> None:
        self._frames.pop(id(code), None)

    def was_reopened(self, code: CodeType) -> bool:
        frame = self._frames.get(id(code))
        return frame is not None and frame.state is _State.REOPENED

    def prepare_for(self, call: CompiledCall, period: object, *, is_checked: bool) -> list[Trace]:
        """Let Dynamo trace other periods' frames again. Where a compile would be an error, return their traces."""
        may_compile = graph_cache.may_compile()
        if self._prepared_for != (period, may_compile):
            self._prepared_for = (period, may_compile)
            for frame in list(self._frames.values()):
                is_due = frame.state is _State.CLOSED_AGAIN or (is_checked and frame.period is not period)
                if may_compile and is_due:
                    graph_cache.allow_compiling(frame.code)
                    frame.state = _State.REOPENED
                elif not may_compile and frame.state is _State.REOPENED:
                    graph_cache.stop_compiling(frame.code, recursively=frame.recursively)
                    frame.state = _State.CLOSED_AGAIN
        if may_compile:
            return []
        traces, called = [], call.code()
        for frame in list(self._frames.values()):
            if (
                frame.trace
                and frame.period is not period
                and (call.callback in frame.callbacks or frame.code is called)
            ):
                frame.period = period
                traces.append(frame.trace)
        return traces
