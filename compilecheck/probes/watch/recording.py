"""Records events from a program's own compiles, without running anything extra."""

import ast
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType

from ..._torch import errors
from ..._torch.call_stack import CallEndings, Stack
from ..._torch.graph_cache import LastGuard
from ..._torch.observer import CompileObserver, FrameCompiled, FrameOffered, is_remainder, own_code
from ..._torch.recompiles import FailedGuard, Recompile
from ..._torch.version import require_supported
from ..._torch.watch import TracedBreak, TracedFrame, Watch
from ...model.breaks import Break, ErrorKind, Function, TraceStart
from ...model.code import Frame, Owner, innermost_user_frame
from ...model.events import (
    BreakSeen,
    BreaksSearched,
    CheckerFailed,
    Compiled,
    Emit,
    FrameSkipped,
    Guard,
    LimitReached,
    Recompiled,
    Skip,
    Switch,
    SwitchedOff,
    Visits,
)
from ..backends import recompiles
from ..breaks.operations import describe_break
from ..target import source
from ..target.describe import Describer, Place, definition_line, find_roots
from .catching import Raised

CountRuns = Callable[[LastGuard], None]
Line = tuple[str, int]


@dataclasses.dataclass
class _History:
    """Holds what is known from the earlier compiles of one code object."""

    closures: set[tuple[int, ...]] = dataclasses.field(default_factory=set)
    traced: Watch = dataclasses.field(default_factory=Watch)
    """This is the last compile, whose guards are those that fail next."""


@dataclasses.dataclass(frozen=True)
class _DescribedBreak:
    found: Break
    inlined: tuple[Place, ...]
    """The real frames above these differ from one caller to the next."""
    functions: tuple[Function, ...]


@dataclasses.dataclass(frozen=True)
class Trace:
    """This is what Dynamo met in one frame. It holds none of the program's values, so it can be kept."""

    code: CodeType
    breaks: tuple[_DescribedBreak, ...] = ()
    abandoned: bool = False
    raises: bool = False
    why_skipped: Skip | None = None
    failure: FrameSkipped | None = None
    recompiled: Recompiled | None = None
    """This says what changed, for a test that runs this graph after another of the frame's."""


class Recording:
    """Holds the hooks in this process's Dynamo, and the state that all their listeners share."""

    def __init__(self, start: str) -> None:
        require_supported()
        self.describer, self.observer, self.endings = Describer(find_roots(start)), CompileObserver(), CallEndings()
        self.histories: dict[int, _History] = {}
        self.observer.install()

    def begin(self, emit: Emit) -> "Recorder":
        self.observer.listener = recorder = Recorder(self, emit)
        return recorder

    def end(self) -> None:
        self.observer.listener = None


class Recorder:
    def __init__(self, recording: Recording, emit: Emit, on_raise: Callable[[Raised], None] | None = None) -> None:
        """Take `on_raise` to be called with each error that goes to the program, just before the error's events."""
        self._describer, self._endings, self._histories = recording.describer, recording.endings, recording.histories
        self._emit, self._on_raise = emit, on_raise
        self._seen: set[object] = set()
        self._broken_lines: set[Line] = set()
        self._runs: dict[Line, dict[CodeType, Tally]] = {}
        """This counts, for each line with a graph break, the runs of each frame that breaks because of it."""

    def own_graphs(self, code: CodeType) -> None:
        """Return `None`, since all of a program's graphs are its own."""

    def on_own_error(self, error: Exception) -> None:
        self._emit(CheckerFailed(self._describer.failure(error)))

    def on_switched_off(self, switch: Switch) -> None:
        if switch not in self._seen:
            self._seen.add(switch)
            self._emit(SwitchedOff(switch))

    def on_offered(self, offered: FrameOffered) -> None:
        if offered.why_skipped:
            self._record_skip(offered.code, offered.stack(), offered.why_skipped)

    def on_compiled(self, compiled: FrameCompiled) -> None:
        self.record(compiled)

    def record(self, compiled: FrameCompiled) -> Trace:
        self._emit(Compiled())
        stack = compiled.stack
        if compiled.raises and compiled.error and self._on_raise:
            self._on_raise(Raised(compiled.error, stack.outside[-1] if stack.outside else None))
        above = _places(stack.inside, compiled.code)
        breaks = tuple(self._described(traced, above, stack) for traced in compiled.breaks)
        trace = Trace(compiled.code, breaks, compiled.watch.abandoned, compiled.raises)
        self._record_breaks(trace, stack, compiled.count_runs)

        history = self._histories.setdefault(id(compiled.code), _History())
        recompiled = self._recompiled(compiled.cause, above, compiled, history)
        failure: FrameSkipped | LimitReached | None = None
        for recompile in compiled.recompiles:
            if recompile.limit is not None:
                failure = self._limit_reached(recompile, recompile.limit, above, compiled, history)
            elif recompiled:
                self._emit(recompiled)
        history.closures.add(compiled.closure)
        history.traced = Watch(
            compiled.watch.lines, size_guards=compiled.watch.size_guards, specialized=compiled.watch.specialized
        )
        if compiled.error and not (compiled.raises or breaks or failure):
            _, frame = self._function(compiled, above)
            failure = FrameSkipped(frame, why=Skip.ERROR, error=errors.explanation(errors.root_cause(compiled.error)))
        if failure:
            self._emit(failure)
        # Whether the limit is reached again depends on the graphs that the next test runs.
        kept = failure if isinstance(failure, FrameSkipped) else None
        return dataclasses.replace(trace, failure=kept, recompiled=recompiled)

    def replay(self, trace: Trace, stack: Stack, count_runs: CountRuns) -> None:
        """Record a frame that is about to run as Dynamo traced it earlier, perhaps for another caller."""
        if trace.why_skipped:
            self._record_skip(trace.code, stack, trace.why_skipped)
            return
        self._emit(Compiled())
        self._record_breaks(trace, stack, count_runs)
        if trace.failure:
            self._emit(trace.failure)

    def flush(self) -> None:
        if self._runs:
            self._emit(BreaksSearched((), tuple(self._visits(line) for line in list(self._runs))))

    def _record_skip(self, code: CodeType, stack: Stack, why: Skip) -> None:
        # Beneath a frame that has broken, passing over a generator is routine.
        is_outermost = not any(self._describer.owner(frame.f_code.co_filename).can_be_blamed for frame in stack.inside)
        if is_outermost and self._describer.owner(code.co_filename).can_be_blamed and (code, why) not in self._seen:
            self._seen.add((code, why))
            describer = self._describer.checking_file(code.co_filename)
            self._emit(FrameSkipped(describer.start_of(code), why=why))

    def _own(self, places: Sequence[Place], stack: Stack) -> tuple[Describer, list[Place]]:
        """Return the describer and the places to report. As under `trace`, the package of what was compiled is the
        user's if nothing else is. If all of it is torch's, the line that called it is used."""
        describer = self._describer
        owners = [describer.owner(place.code.co_filename, module=place.module) for place in places]
        if Owner.USER in owners:
            return describer, list(places)
        if Owner.LIBRARY in owners:
            return describer.checking_file(places[owners.index(Owner.LIBRARY)].code.co_filename), list(places)
        callers = [frame for frame in stack.outside if describer.owner(frame.f_code.co_filename) is Owner.USER]
        return describer, [*map(Place.of, callers[-1:]), *places]

    def _described(self, traced: TracedBreak, above: Sequence[Place], stack: Stack) -> _DescribedBreak:
        inlined = tuple(Place(frame.code, frame.module, frame.line, frame.span) for frame in traced.frames)
        describer, _ = self._own([*above, *inlined], stack)
        functions = tuple(_facts(describer, frame) for frame in traced.frames if not frame.is_remainder)
        return _DescribedBreak(describe_break(describer, traced, (), TraceStart.ENTRY), inlined, functions)

    def _record_breaks(self, trace: Trace, stack: Stack, count_runs: CountRuns) -> None:
        for described in trace.breaks:
            self._record_break(described, trace, stack, count_runs)

    def _record_break(self, described: _DescribedBreak, trace: Trace, stack: Stack, count_runs: CountRuns) -> None:
        describer, places = self._own([*_places(stack.inside, trace.code), *described.inlined], stack)
        frames = describer.stack(places)
        frame = innermost_user_frame(frames)
        line = (frame.file, frame.line) if frame else ("", 0)
        is_users = describer.owner(trace.code.co_filename) is Owner.USER
        part = f"{'the rest' if is_remainder(trace.code) else 'all'} of `{own_code(trace.code).co_name}`"
        abandoned = part if trace.abandoned and is_users else None
        identity = (*((place.code.co_filename, place.line) for place in places), described.found.explanation, abandoned)
        if identity not in self._seen or trace.raises:
            self._seen.add(identity)
            # Dynamo goes on to trace each function beneath a break, and meets much there that is beside the point.
            follows_another = line in self._broken_lines or is_remainder(trace.code)
            trace_start = TraceStart.RESUMED if follows_another and not trace.raises else TraceStart.ENTRY
            self._broken_lines.update(() if trace.raises else [line])
            abandons = None if trace.raises else abandoned
            found = dataclasses.replace(described.found, stack=frames, trace_start=trace_start, abandons=abandons)
            self._emit(BreaksSearched(described.functions, ()))
            seen = BreakSeen(found, warm=True, raised=trace.raises)
            if found.error_kind is ErrorKind.EXCEPTION and stack.call and not trace.raises:
                # An exception that the call really raises is no break.
                self._endings.when_it_returns(stack.call, functools.partial(self._emit, seen))
            else:
                self._emit(seen)
        if is_users or line not in self._runs:
            self._count(line, trace, count_runs)

    def _count(self, line: Line, trace: Trace, count_runs: CountRuns) -> None:
        runs = self._runs.setdefault(line, {})
        if trace.abandoned and runs:
            return  # the frame that called it is counted, and exactly

        def report() -> None:  # often enough to rank the causes, should the process be killed
            self._emit(BreaksSearched((), (self._visits(line),)))

        tally = runs.setdefault(own_code(trace.code), Tally(report))
        tally.tick()
        if not trace.raises:
            count_runs(tally.tick)

    def _visits(self, line: Line) -> Visits:
        return Visits(*line, max((tally.count for tally in list(self._runs[line].values())), default=0))

    def _function(self, compiled: FrameCompiled, above: Sequence[Place]) -> tuple[Describer, Frame | None]:
        """Return the definition of what was compiled or, if that is not the user's, the user's line that led to it."""
        code = own_code(compiled.code)
        describer, places = self._own([*above, Place(code, "", definition_line(code))], compiled.stack)
        frame = innermost_user_frame(describer.stack(places))
        return describer, frame and dataclasses.replace(frame, callee=None)

    def _limit_reached(
        self, hit: Recompile, limit: int, above: Sequence[Place], compiled: FrameCompiled, history: _History
    ) -> LimitReached:
        describer, frame = self._function(compiled, above)
        code, guard = own_code(compiled.code), _guard(hit.guard, history, describer) if hit.guard else None
        is_shared = len(history.closures | {compiled.closure}) > limit // 2
        sharers = recompiles.functions_with(code) if is_shared else ()
        if sharers and describer.owner(code.co_filename).can_be_blamed:
            frame = recompiles.call_of_wrapped(code, describer)
        wrapper = describer.start_of(code).function if sharers else None
        guards = tuple(_guard(failed, history, describer) for failed in hit.all_guards)
        return LimitReached(None, frame, limit, guard, sharers, wrapper, not compiled.raises, guards)

    def _recompiled(
        self, failed: FailedGuard | None, above: Sequence[Place], compiled: FrameCompiled, history: _History
    ) -> Recompiled | None:
        if failed is None or failed.about_backend:
            return None
        describer, frame = self._function(compiled, above)
        # torch compiles all its own modules and functions through one wrapper, which holds each as `fn`.
        is_another = compiled.closure not in history.closures or failed.subject == "fn"
        if is_another and describer.owner(own_code(compiled.code).co_filename) is Owner.TORCH:
            return None
        return Recompiled(None, _guard(failed, history, describer), frame, compiled.code.co_name)


def _guard(failed: FailedGuard, history: _History, describer: Describer) -> Guard:
    return recompiles.described(failed, history.traced, describer)


def _places(frames: Sequence[FrameType], compiling: CodeType) -> list[Place]:
    """Return the places of the frames, leaving out those that only call their own resume function."""
    callees = [*(frame.f_code for frame in frames[1:]), compiling]
    return [
        Place.of(frame)._replace(code=own_code(frame.f_code))
        for frame, callee in zip(frames, callees, strict=False)
        if not is_remainder(callee)
    ]


def _facts(describer: Describer, frame: TracedFrame) -> Function:
    """Describe a function. What it returns is read from its source, since a trace that breaks stops before that."""
    body = source.body_of(frame.code)
    nodes = source.in_own_scope(body.definition) if body else ()
    returns_something = any(isinstance(node, ast.Return) and node.value for node in nodes)
    parameters = frame.code.co_varnames[: frame.code.co_argcount + frame.code.co_kwonlyargcount]
    # A kernel compiler's launcher takes `*args`, and returns something that is no tensor.
    is_library = describer.owner(frame.code.co_filename) is Owner.LIBRARY
    return Function(
        describer.roots.shorten(frame.code.co_filename),
        definition_line(frame.code),
        frame.tensors,
        takes_arguments=bool(set(parameters) - {"self", "cls"}),
        returns_tensors=returns_something
        and bool(set(frame.tensors) & set(parameters) if is_library else frame.tensors),
        returns_nothing=body is not None and not returns_something,
    )


class Tally:
    def __init__(self, on_doubled: Callable[[], None]) -> None:
        self._on_doubled = on_doubled
        self._granted = 0
        self._block: Iterator[bool] = iter(())
        ticks = itertools.chain.from_iterable(iter(self._next_block, None))
        self.tick: Callable[..., bool] = functools.partial(next, ticks)
        """This counts one run and returns true. It takes one argument or none, and ignores it."""

    @property
    def count(self) -> int:
        return self._granted - operator.length_hint(self._block)

    def _next_block(self) -> Iterator[bool]:
        size = max(self._granted, 1)
        if self._granted:
            self._on_doubled()
        self._granted += size
        self._block = block = itertools.repeat(True, size)
        return block
