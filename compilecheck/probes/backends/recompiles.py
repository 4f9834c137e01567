"""Reports recompiles, the recompile limit, and frames that Dynamo skips silently."""

import ast
import gc
import linecache
import re
from collections.abc import Iterable
from dataclasses import replace
from types import CodeType, FunctionType

from ..._torch import entry
from ..._torch.recompiles import FailedGuard, Recompile, op_that_fixed, places_that_fixed, recompile_limit
from ..._torch.watch import Watch
from ...model.code import LONGEST_SOURCE_LINE, Frame, Owner
from ...model.events import Event, FrameSkipped, Guard, LimitReached, OpArgument, Recompiled
from ..target import source
from ..target.calls import Call
from ..target.describe import Describer, Place, function_of
from ..target.subject import Subject


class RecompileProbe:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._describer = subject, subject.describer

    def why_not_traced(self, backend: str) -> Event | None:
        """Return what, if anything, keeps `torch.compile(target)` from tracing the target's own frame."""
        with self._subject.fresh(self._subject.calls[0]) as twin:
            tried = entry.try_admission(self._subject.target, twin.args, twin.kwargs)
        if tried.limit_hit:
            return self._limit_reached(backend, tried.limit_hit, None, silent=False)
        skipped = [code for code in tried.skipped if self._describer.owner(code.co_filename).can_be_blamed]
        if not tried.traced:
            function = self._outermost_function()
            skipped = [function.__code__] if function else []
        elif not skipped:
            return None
        code = skipped[0] if skipped else None
        if code and entry.graphs_cached_on(code) >= recompile_limit():
            return self._limit_reached(backend, Recompile(code, None, recompile_limit()), None, silent=True)
        return self.skipped(code)

    def skipped(self, code: CodeType | None = None) -> FrameSkipped:
        frame = self._describer.start_of(code) if code else self._describer.definition(self._subject.target)
        return FrameSkipped(frame, entry.switch_that_disables_dynamo())

    def events(self, backend: str, log: Iterable[Recompile], call: Call, watch: Watch) -> list[Event]:
        events: list[Event] = []
        for recompile in log:
            ours = entry.is_our_entry(recompile.code)
            guard = self._guard(recompile.guard, call if ours else None, watch) if recompile.guard else None
            if recompile.limit is not None:
                guards = tuple(self._guard(failed, call if ours else None, watch) for failed in recompile.all_guards)
                events.append(
                    replace(self._limit_reached(backend, recompile, guard, silent=not ours), all_guards=guards)
                )
            elif ours and guard:
                events.append(Recompiled(backend, guard))
        return events

    def _outermost_function(self) -> FunctionType | None:
        function = getattr(self._subject.target, "__func__", self._subject.target)
        return function if isinstance(function, FunctionType) else function_of(function)

    def _limit_reached(self, backend: str, hit: Recompile, guard: Guard | None, *, silent: bool) -> LimitReached:
        assert hit.limit is not None
        sharers = () if entry.is_our_entry(hit.code) else functions_with(hit.code)
        if not self._describer.owner(hit.code.co_filename).can_be_blamed:
            frame = self._describer.definition(self._subject.target)
        else:
            frame = call_of_wrapped(hit.code, self._describer) if sharers else self._describer.start_of(hit.code)
        wrapper = self._describer.start_of(hit.code).function
        return LimitReached(backend, frame, hit.limit, guard, sharers, wrapper if sharers else None, silent)

    def _guard(self, failed: FailedGuard, call: Call | None, watch: Watch) -> Guard:
        guard = described(failed, watch, self._describer)
        if not call:
            return guard
        subject, text = (self._in_users_names(words, call) for words in (guard.subject, guard.text))
        return replace(guard, subject=subject, text=text)

    def _in_users_names(self, text: str, call: Call) -> str:
        names = self._subject.parameter_names(call)
        text = re.sub(r"(?<![\w.])target\b", lambda _: self._subject.name, text)
        text = re.sub(r"\bkwargs\['(\w+)'\]", r"\1", text)
        return re.sub(
            r"(?<![\w.])args\[(\d+)\]",
            lambda at: names[int(at[1])] if int(at[1]) < len(names) else at[0],
            text,
        )


def functions_with(code: CodeType) -> tuple[str, ...]:
    """Return the names of the functions that share this code object, or nothing if it is not shared."""
    functions = [fn for fn in gc.get_referrers(code) if isinstance(fn, FunctionType) and fn.__code__ is code]
    if len(functions) < 2 or not code.co_freevars:
        return ()
    return tuple(sorted(function.__name__ for function in functions))


def call_of_wrapped(code: CodeType, describer: Describer) -> Frame:
    """Return the frame at which a decorator's wrapper calls the function that it closes over."""
    body = source.body_of(code)
    for node in source.in_own_scope(body.definition) if body else ():
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in code.co_freevars:
            span = (node.lineno, node.end_lineno or 0, node.col_offset, node.end_col_offset or 0)
            return describer.frame(Place(code, "", node.lineno, span))
    return describer.start_of(code)


def described(failed: FailedGuard, watch: Watch, describer: Describer) -> Guard:
    use = op_that_fixed(failed.subject, watch.specialized)
    specialized_by = OpArgument(use.op, use.parameter, use.is_float) if use else None
    origin = _origin_of(failed, watch, describer)
    return Guard(failed.subject, failed.text, failed.about_kind, origin, specialized_by, failed.is_size_0_or_1)


def _origin_of(failed: FailedGuard, watch: Watch, describer: Describer) -> Frame | None:
    files = {file for file, _ in watch.lines}
    for path, line in (*places_that_fixed(failed.subject, watch.size_guards), *failed.places):
        for file in files:
            if file.endswith(path) and describer.owner(file) is Owner.USER:
                text = linecache.getline(file, line).rstrip()[:LONGEST_SOURCE_LINE]
                name = source.function_at(file, line)
                return Frame(describer.roots.shorten(file), line, name, source=text)
    return None
