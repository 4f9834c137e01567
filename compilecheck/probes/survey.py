"""Finding the breaks behind the first one.

Dynamo stops at its first break, and without `fullgraph` it gives up on any frame that breaks inside
a loop, `with` or `try`. So the target is run uncompiled under `sys.settrace`, and whenever the run
reaches a statement that Dynamo has not seen, Dynamo is asked to trace on from there with the real
values. The real run supplies the path and the objects; only Dynamo says what breaks.
"""

import contextlib
import dis
import functools
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch

from .._torch import dry_run, visibility
from .._torch.watch import CachedCall, TracedBreak
from ..model.breaks import Footing
from ..model.code import Owner
from . import continuation
from .describe import Describer, Place
from .ledger import Ledger
from .source import Body, Statement, body_of, key_of
from .subject import backward
from .suspects import suspects

MOST_QUESTIONS = 2000
_FREE_LIBRARY_QUESTIONS = 24
"""A kernel compiler breaks on most of its lines. After this many, only new kinds of callee are tried."""
_VISITS_CHECKED_FOR_NEW_CALLEES = 64
_TRANSPARENT_STDLIB = ("contextlib", "functools")


@dataclass(eq=False)
class _Activation:
    """A frame of the real run."""

    frame: FrameType
    caller: "_Activation | None"
    owner: Owner
    hidden: bool
    """Dynamo never looks inside it, so neither do we."""
    body: Body | None = None
    reached: bool | None = None
    """Whether Dynamo would trace this frame. Finding out costs a question, so it is done on demand."""
    statement: Statement | None = None
    line: int = 0
    results: dict[CodeType, object] = field(default_factory=dict)
    """What the functions with breaks have returned during the current statement."""

    def callers(self) -> Iterator["_Activation"]:
        caller = self.caller
        while caller:
            yield caller
            caller = caller.caller

    def calling_statement(self) -> "_Activation | None":
        return next((caller for caller in self.callers() if caller.statement), None)


def _drive(target: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    return target(*args, **kwargs)


def _only_jumps(frame: FrameType) -> bool:
    """The jump that ends a loop carries the line of the body's last statement, run or not."""
    opcodes = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 8 : 2]
    return next((dis.opname[op] for op in opcodes if op != dis.EXTENDED_ARG), "").startswith("JUMP")


class Survey:
    def __init__(self, describer: Describer, ledger: Ledger) -> None:
        self._describer, self._ledger = describer, ledger
        self._flag = visibility.CompilingFlag()
        self._top: _Activation | None = None
        self._above: Sequence[Place] = ()
        self._questions: Counter[bool] = Counter()
        """By whether they were about the user's own code."""
        self._asked: set[object] = set()
        self.gaps: list[str] = []
        """Why the survey is incomplete, if it is."""

    def follow(
        self, target: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        """Run the call for real, forward and backward. Raises what its forward pass raises."""
        with self._tracing(lambda frame: frame.f_code is _drive.__code__):
            output = _drive(target, args, kwargs)
        with self._tracing(visibility.runs_function_backward), contextlib.suppress(Exception):
            backward(output)  # if it raises, so does the reference run's, which reports it

    def follow_cached_calls(self) -> None:
        """A warm `lru_cache` keeps the real run out of a function that Dynamo traces all the same."""
        for cached, above in self._ledger.cached_calls_not_run():
            self._above = above
            try:
                self._follow_cached(cached)
            finally:
                self._above = ()

    def _follow_cached(self, cached: CachedCall) -> None:
        obstacle = "its arguments exist only inside the trace"
        if cached.args is not None:
            try:
                return self.follow(cached.function, cached.args, cached.kwargs)
            except Exception as error:
                obstacle = f"running it again raised {type(error).__name__}"
        # A library's call has to be wrapped or hoisted whole, whatever else it hides.
        if self._describer.owner(cached.function.__code__.co_filename) is Owner.USER:
            self.gaps.append(f"`{cached.function.__qualname__}` is cached, and {obstacle}")
        return None

    @contextlib.contextmanager
    def _tracing(self, is_root: Callable[[FrameType], bool]) -> Iterator[None]:
        earlier = sys.gettrace()
        with torch.compiler.set_stance("force_eager"):
            sys.settrace(functools.partial(self._on_call, is_root))
            try:
                yield
            finally:
                sys.settrace(earlier)
                self._flag.set(False)
                self._top = None

    def _on_call(self, is_root: Callable[[FrameType], bool], frame: FrameType, *_: object) -> Any:
        caller = self._top
        if caller.hidden if caller else not is_root(frame):
            return None
        self._top = activation = self._activate(frame, caller)
        self._follow_compiled_path()
        frame.f_trace_lines = activation.body is not None
        return self._on_event

    def _activate(self, frame: FrameType, caller: _Activation | None) -> _Activation:
        code, module = frame.f_code, str(frame.f_globals.get("__name__", ""))
        owner = self._describer.owner(code.co_filename, caller and caller.owner)
        if caller is None:
            return _Activation(
                frame, None, owner, False, body_of(code) if owner is Owner.CHECKER else None, True
            )
        if owner is Owner.TORCH:
            return _Activation(frame, caller, owner, hidden=not visibility.passes_through(module))
        if not owner.can_be_blamed:
            return _Activation(frame, caller, owner, hidden=module not in _TRANSPARENT_STDLIB)
        if code.co_name == "<module>" or visibility.captures_whole(module) or caller.reached is False:
            return _Activation(frame, caller, owner, hidden=True)
        self._ledger.called(frame, owner)
        return _Activation(frame, caller, owner, False, body_of(code))

    def _follow_compiled_path(self) -> None:
        top = self._top
        self._flag.set(top is not None and top.owner.can_be_blamed and not top.hidden)

    def _on_event(self, frame: FrameType, event: str, value: object) -> Any:
        activation = self._top
        if activation is None or activation.frame is not frame:
            return None  # a generator, resumed from hidden code
        try:
            if event == "line" and not _only_jumps(frame):
                self._on_line(activation)
            elif event == "return":
                self._top = activation.caller
                self._on_return(activation, value)
        except Exception as error:  # it would otherwise surface in the user's code, and end the tracing
            place = f"{self._describer.roots.shorten(frame.f_code.co_filename)}:{frame.f_lineno}"
            self.gaps.append(f"tracing could not resume at {place} ({type(error).__name__}: {error})"[:300])
        self._follow_compiled_path()
        return self._on_event

    def _on_line(self, activation: _Activation) -> None:
        assert activation.body
        frame = activation.frame
        statement = activation.body.by_line.get(frame.f_lineno)
        # A statement of several lines reports each of them, and returns to its first.
        continues = statement is activation.statement and frame.f_lineno != activation.line
        activation.line = frame.f_lineno
        if statement is None or continues or self._leaves_with_block(activation, statement):
            return
        activation.statement, activation.results = statement, {}
        visits = self._ledger.visit(statement)
        if activation.owner is Owner.CHECKER or visits > _VISITS_CHECKED_FOR_NEW_CALLEES:
            return

        unseen = not self._ledger.has_traced(frame) and self._first_time(statement)
        if not self._asks_freely(activation):
            if not self._ledger.has_traced(frame) and self._has_new_suspects(
                activation, self._user_line(activation)
            ):
                self._look_over(activation, continuation.of_header)
        elif (self._has_new_suspects(activation, statement) and visits > 1) or unseen:
            self._resume(activation)

    @staticmethod
    def _leaves_with_block(activation: _Activation, statement: Statement) -> bool:
        """Python goes back to a `with` line to call `__exit__`."""
        inner = activation.statement
        while inner and inner.parent is not statement:
            inner = inner.parent
        if inner and hasattr(statement.node, "items"):
            activation.statement = statement.parent or statement
            return True
        return False

    def _on_return(self, activation: _Activation, value: object) -> None:
        """The rest of the calling statement may break too, as in `load_library().launch(x)`."""
        frame, code = activation.frame, activation.frame.f_code
        self._ledger.returned(code, value)
        asker = activation.calling_statement()
        if asker is None or not self._ledger.has_break(code) or code.co_flags & inspect.CO_GENERATOR:
            return
        is_constructor = code.co_name == "__init__" and code.co_argcount
        asker.results[code] = frame.f_locals.get(code.co_varnames[0]) if is_constructor else value
        if self._asks_freely(asker) and self._first_time(asker.statement, code):
            self._look_over(asker, continuation.of_header)

    def _resume(self, activation: _Activation) -> None:
        rest = self._continuation(activation, continuation.from_statement)
        if rest is None:
            return
        answer = dry_run.resume(*rest)
        self._ledger.traced(answer.lines, answer.codes)
        self._record(activation, answer.breaks, Footing.RESUMED)
        if answer.breaks and activation.owner is Owner.USER:
            self._look_over(activation, continuation.from_statement)

    def look_over_entry(
        self, target: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        answer = dry_run.step_over(_drive, (target, tuple(args), dict(kwargs)), {}, self._can_step_in)
        self._ledger.traced((), answer.codes)
        self._record(None, answer.breaks, Footing.STEPPED_OVER)

    def _look_over(
        self, activation: _Activation, build: Callable[..., continuation.Continuation | None]
    ) -> None:
        """Step over breaks, to find those later in the same statement or fed by an earlier value."""
        if rest := self._continuation(activation, build):
            answer = dry_run.step_over(*rest, activation.results, self._can_step_in)
            self._ledger.traced((), answer.codes)
            self._record(activation, answer.breaks, Footing.STEPPED_OVER)

    def _continuation(
        self, activation: _Activation, build: Callable[..., continuation.Continuation | None]
    ) -> tuple[Callable[..., object], list[object]] | None:
        if not self._is_reached(activation):
            return None
        if self._questions.total() >= MOST_QUESTIONS:
            self.gaps.append(f"the search stops after {MOST_QUESTIONS:,} partial traces")
            return None
        self._questions[activation.owner is Owner.USER] += 1
        self._flag.set(False)
        rest = build(activation.frame, activation.body, activation.statement)
        return rest and (rest.function, [visibility.traceable(value) for value in rest.variables])

    def _is_reached(self, activation: _Activation) -> bool:
        """False under a native callback, or in a function that Dynamo runs instead of tracing."""
        if activation.reached is None:
            assert activation.caller
            activation.reached = self._is_reached(activation.caller) and self._is_entered(activation)
        return activation.reached

    def _is_entered(self, activation: _Activation) -> bool:
        assert activation.caller
        code, asker = activation.frame.f_code, activation.calling_statement()
        if not activation.owner.can_be_blamed or activation.caller.owner is Owner.TORCH or asker is None:
            return True
        if not self._ledger.has_entered(code) and self._first_time("enters", asker.statement, key_of(code)):
            self._look_over(asker, continuation.of_header)
        return self._ledger.has_entered(code)

    def _record(
        self, activation: _Activation | None, breaks: Sequence[TracedBreak], footing: Footing
    ) -> None:
        callers = reversed(list(activation.callers())) if activation and breaks else ()
        above = [*self._above, *(Place.of(caller.frame) for caller in callers)]
        for found in breaks:
            self._ledger.add(found, above, footing)

    def _can_step_in(self, code: CodeType, module: str) -> bool:
        return self._describer.owner(code.co_filename).can_be_blamed and not visibility.captures_whole(module)

    def _asks_freely(self, activation: _Activation) -> bool:
        return (
            activation.owner in (Owner.USER, Owner.CHECKER)
            or self._questions[False] < _FREE_LIBRARY_QUESTIONS
        )

    def _has_new_suspects(self, activation: _Activation, scope: object) -> bool:
        assert activation.statement
        return any(
            [self._first_time(scope, name) for name in suspects(activation.statement, activation.frame)]
        )

    @staticmethod
    def _user_line(activation: _Activation) -> Statement | None:
        return next((caller.statement for caller in activation.callers() if caller.owner is Owner.USER), None)

    def _first_time(self, *question: object) -> bool:
        new = question not in self._asked
        self._asked.add(question)
        return new
