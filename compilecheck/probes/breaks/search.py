"""Finds every graph break: the first by tracing from the entry, and the others by resuming behind each."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FrameType

from ..._torch import dry_run, visibility
from ..._torch.watch import CachedCall, TracedBreak, Watch
from ...model.breaks import TraceStart
from ...model.code import Owner
from ...model.events import BreakSeen, Emit, Entered, Phase, Unchecked
from ...model.log import may_raise
from ..target.calls import MOST_CALLS_EXPLORED, Call
from ..target.describe import Describer, Place
from ..target.gradients import backward
from ..target.source import Body, Statement, key_of
from ..target.subject import Subject
from . import continuation
from .continuation import Continuation
from .coverage import Coverage
from .following import Activation, Follower
from .suspects import suspects

MOST_RESUMES = 2000
_FREE_LIBRARY_RESUMES = 24
"""A kernel compiler breaks on most of its lines. After this many resumes in libraries, only new callees are tried."""
_VISITS_CHECKED_FOR_NEW_CALLEES = 64

Target = Callable[..., object]
Builder = Callable[[FrameType, Body, Statement], Continuation | None]


class BreakProbe:
    def __init__(self, subject: Subject, dynamic: bool | None, emit: Emit) -> None:
        self._subject, self._dynamic, self._emit = subject, dynamic, emit
        self._coverage = Coverage(subject.describer)
        self._search = BreakSearch(subject.describer, self._coverage)
        self.found_any = self.met_triton_interpreter = False

    def search(self, *, warm: bool) -> bool:
        """Find every graph break of the example calls, and return whether there was one."""
        calls = self._subject.calls[:MOST_CALLS_EXPLORED]
        broken = [call for call in calls if self._breaks_from_entry(call)]
        if broken:
            self._look_behind(broken, warm=warm)
            if len(self._subject.calls) > len(calls):
                self._emit(Unchecked("breaks in later calls", f"only the first {len(calls)} calls are searched"))
        return bool(broken)

    def search_behind(self, found: TracedBreak, watch: Watch, call: Call) -> None:
        """Go on from a break that a real compile has met."""
        self._coverage.traced(watch.lines, watch.codes)
        self._coverage.add(found, (), TraceStart.ENTRY)
        self._look_behind([call], warm=True)

    def _breaks_from_entry(self, call: Call) -> bool:
        with self._subject.fresh(call) as twin:
            answer = dry_run.dry_run(self._subject.target, twin.args, twin.kwargs, self._dynamic)
        self._coverage.traced(answer.lines, answer.codes)
        for found in answer.breaks:
            self._coverage.add(found, (), TraceStart.ENTRY)
        return bool(answer.breaks)

    def _look_behind(self, calls: list[Call], *, warm: bool) -> None:
        self.found_any = True
        self._report(warm)  # now, in case the run below never returns
        self._emit(Entered(Phase.BREAK_SEARCH))
        for call in calls:
            with self._subject.fresh(call) as twin:
                self._search.run(self._subject.target, twin)
        self._report(warm)
        self._emit(self._coverage.close_pass())
        for gap in list(dict.fromkeys(self._search.gaps))[:3]:
            self._emit(Unchecked("further breaks", gap))

    def _report(self, warm: bool) -> None:
        for found in self._coverage.take_breaks():
            self.met_triton_interpreter |= found.is_in_triton_interpreter
            self._emit(BreakSeen(found, warm))


def _drive(target: Target, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    # A statement to ask about even when the target, being a lambda or an `nn.Sequential`, has none.
    return target(*args, **kwargs)


class BreakSearch:
    def __init__(self, describer: Describer, coverage: Coverage) -> None:
        self._describer, self._coverage = describer, coverage
        self._follower = Follower(describer, self)
        self._above: Sequence[Place] = ()
        self._resumes = self._library_resumes = 0
        self._asked: set[object] = set()
        self.gaps: list[str] = []
        """These say why the search is incomplete, if it is."""

    def run(self, target: Target, call: Call) -> None:
        self._step_over(None, Continuation(_drive, (target, tuple(call.args), dict(call.kwargs))))
        try:
            self._follow(target, call)
        except (Exception, SystemExit) as error:  # the target may raise anything
            self.gaps.append(f"running the compiled path uncompiled raised {type(error).__name__}")
        # A warm `lru_cache` keeps the real run out of a function that Dynamo traces all the same.
        for cached, above in self._coverage.cached_calls_not_run():
            self._above = above
            self._follow_cached(cached)
        self._above = ()

    def _follow(self, target: Target, call: Call) -> None:
        with self._follower.following(lambda frame: frame.f_code is _drive.__code__):
            output = _drive(target, call.args, call.kwargs)
        with self._follower.following(visibility.runs_function_backward), may_raise("The backward"):
            backward(output)  # if it raises, so does the reference run's, which reports it

    def _follow_cached(self, cached: CachedCall) -> None:
        obstacle = "its arguments exist only inside the trace"
        if cached.args is not None:
            try:
                self._follow(cached.function, Call(cached.args, cached.kwargs))
                return
            except Exception as error:  # the user's function may raise anything
                obstacle = f"running it again raised {type(error).__name__}"
        # A library's call has to be wrapped or hoisted whole, whatever else it hides.
        if self._describer.owner(cached.function.__code__.co_filename) is Owner.USER:
            self.gaps.append(f"`{cached.function.__qualname__}` is cached, and {obstacle}")

    def on_call(self, activation: Activation) -> None:
        self._coverage.called(activation.frame, activation.owner)

    def on_statement(self, activation: Activation, statement: Statement) -> None:
        visits = self._coverage.visit(statement)
        if activation.owner is Owner.CHECKER or visits > _VISITS_CHECKED_FOR_NEW_CALLEES:
            return
        traced = self._coverage.has_traced(activation.frame)
        if self._resumes_freely(activation):
            # A line that was traced once may call something else on a later pass.
            has_new_callee = self._has_new_suspects(activation.frame, statement, scope=statement) and visits > 1
            if has_new_callee or (not traced and self._first_time(statement)):
                self._resume(activation)
        elif not traced and self._has_new_suspects(activation.frame, statement, scope=_user_statement(activation)):
            self._step_over_statement(activation)

    def on_return(self, activation: Activation, value: object) -> None:
        """Trace the rest of the calling statement, which may break too, as in `load_library().launch(x)`."""
        frame, code = activation.frame, activation.frame.f_code
        if not self._coverage.has_break(code) or code.co_flags & inspect.CO_GENERATOR:
            return
        self._coverage.returned(code, value)
        if caller := activation.nearest_statement_above():
            is_constructor = code.co_name == "__init__" and code.co_argcount
            caller.results[code] = frame.f_locals.get(code.co_varnames[0]) if is_constructor else value
            if self._resumes_freely(caller) and self._first_time("returns", caller.statement, code):
                self._step_over_statement(caller)

    def on_own_error(self, frame: FrameType, error: Exception) -> None:
        place = f"{self._describer.roots.shorten(frame.f_code.co_filename)}:{frame.f_lineno}"
        self.gaps.append(f"tracing could not resume at {place} ({type(error).__name__}: {error})"[:300])

    def _resume(self, activation: Activation) -> None:
        if rest := self._continuation(activation, continuation.from_statement):
            answer = dry_run.resume(rest.function, rest.variables)
            self._coverage.traced(answer.lines, answer.codes)
            self._record(activation, answer.breaks, TraceStart.RESUMED)
            if answer.breaks and activation.owner is Owner.USER:
                self._step_over(activation, rest)

    def _step_over_statement(self, activation: Activation) -> None:
        if header := self._continuation(activation, continuation.of_header):
            self._step_over(activation, header)

    def _step_over(self, activation: Activation | None, rest: Continuation) -> None:
        """Find the breaks later in the same statement, and those fed by a value from before a break."""
        results = activation.results if activation else {}
        answer = dry_run.step_over(rest.function, rest.variables, results, self._can_step_in)
        self._coverage.traced((), answer.codes)  # with placeholders about, no line counts as checked
        self._record(activation, answer.breaks, TraceStart.STEPPED_OVER)

    def _continuation(self, activation: Activation, build: Builder) -> Continuation | None:
        if not (activation.body and activation.statement and self._is_reached(activation)):
            return None
        if self._resumes >= MOST_RESUMES:
            self.gaps.append(f"the search stops after resuming {MOST_RESUMES:,} times")
            return None
        self._resumes += 1
        self._library_resumes += not _is_users(activation)
        return build(activation.frame, activation.body, activation.statement)

    def _is_reached(self, activation: Activation) -> bool:
        """Return whether Dynamo traces the frame. It does not under a native callback, or where it only runs it."""
        if activation.reached is None and activation.caller:
            passed_on = not activation.owner.can_be_blamed or activation.caller.owner in (Owner.TORCH, Owner.STDLIB)
            activation.reached = self._is_reached(activation.caller) and (passed_on or self._is_entered(activation))
        return bool(activation.reached)

    def _is_entered(self, activation: Activation) -> bool:
        code, caller = activation.frame.f_code, activation.nearest_statement_above()
        if caller is None:
            return True
        if not self._coverage.has_entered(code) and self._first_time("enters", caller.statement, key_of(code)):
            self._step_over_statement(caller)
        return self._coverage.has_entered(code)

    def _record(self, activation: Activation | None, breaks: Sequence[TracedBreak], trace_start: TraceStart) -> None:
        callers = reversed(list(activation.callers())) if activation and breaks else ()
        above = [*self._above, *(Place.of(caller.frame) for caller in callers)]
        for found in breaks:
            self._coverage.add(found, above, trace_start)

    def _can_step_in(self, code: CodeType, module: str) -> bool:
        return self._describer.owner(code.co_filename).can_be_blamed and not visibility.captures_whole(module)

    def _resumes_freely(self, activation: Activation) -> bool:
        return _is_users(activation) or self._library_resumes < _FREE_LIBRARY_RESUMES

    def _has_new_suspects(self, frame: FrameType, statement: Statement, scope: Statement | None) -> bool:
        new = {(scope, name) for name in suspects(statement, frame)} - self._asked
        self._asked |= new
        return bool(new)

    def _first_time(self, *question: object) -> bool:
        new = question not in self._asked
        self._asked.add(question)
        return new


def _is_users(activation: Activation) -> bool:
    return activation.owner in (Owner.USER, Owner.CHECKER)


def _user_statement(activation: Activation) -> Statement | None:
    return next((caller.statement for caller in activation.callers() if caller.owner is Owner.USER), None)
