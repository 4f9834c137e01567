"""Asks Dynamo whether it can trace a call under `fullgraph=True`, without running anything."""

import contextlib
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.exc import ObservedException, RestartAnalysis
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables import ConstantVariable

from .isolation import fresh_dynamo, quiet
from .operands import CARRIED, Placeholder, operand
from .own_code import with_own_code
from .visibility import traceable
from .watch import TracedBreak, Watch, hook

_MOST_STEPS_OVER_ONE_LINE = 6
"""After this many, a trace is going round a loop and will learn nothing new."""


class NotTraced(Exception):
    """Dynamo never looked at the frame that it was given."""


class StopTracing(BaseException):
    """Stops Dynamo before it builds a graph or guards. It is not an `Exception`, which Dynamo would wrap."""


@dataclass(frozen=True)
class DryRun:
    breaks: tuple[TracedBreak, ...]
    lines: frozenset[tuple[str, int]]
    codes: frozenset[types.CodeType]


def dry_run(
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    dynamic: bool | None,
) -> DryRun:
    """Trace `function(*args, **kwargs)` up to its first break."""
    return _trace(_Exact(), function, (), args, kwargs, (), dynamic)


def resume(function: Callable[..., object], variables: Sequence[object]) -> DryRun:
    """Trace the remainder of a function, given its variables, up to the next break."""
    return _trace(_Exact(), function, map(traceable, variables), (), {}, (), False)


def step_over(
    function: Callable[..., object],
    variables: Sequence[object],
    results: Mapping[types.CodeType, object],
    can_step_in: Callable[[types.CodeType, str], bool],
) -> DryRun:
    """Trace as `resume` does, but carry on past each call that breaks the graph.

    A function in `results` is not traced: it gives the value it really returned. Any other call
    that breaks, from code that `can_step_in` accepts, gives a placeholder.
    """
    watch = _SteppingOver(results=list(results), can_step_in=can_step_in)
    return _trace(watch, function, map(traceable, variables), (), {}, list(results.values()), False)


def _traced_entry(function: Any, carried_variables: Any, args: Any, kwargs: Any, results: Any) -> None:
    # If Dynamo declines this frame it runs for real, and must not call the function.
    if torch.compiler.is_dynamo_compiling():
        function(*carried_variables, *args, **kwargs)


assert CARRIED in _traced_entry.__code__.co_varnames


@dataclass
class _Exact(Watch):
    breaks: list[TracedBreak] = field(default_factory=list)

    @contextlib.contextmanager
    def installed(self) -> Iterator[Watch]:
        with super().installed(), hook(OutputGraph, "compile_subgraph", self._on_end):
            yield self

    def _on_end(self, *_: Any, **__: Any) -> None:
        raise StopTracing


@dataclass
class _SteppingOver(_Exact):
    results: list[types.CodeType] = field(default_factory=list)
    can_step_in: Callable[[types.CodeType, str], bool] = lambda code, module: False
    _stepped_over: Counter[tuple[types.CodeType, int]] = field(default_factory=Counter)

    @contextlib.contextmanager
    def installed(self) -> Iterator[Watch]:
        with super().installed(), hook(InliningInstructionTranslator, "inline_call", self._on_inline):
            yield self

    def on_call(self, call: Callable[..., None], translator: Any, fn: Any, args: Any, kwargs: Any) -> None:
        if self.results and (code := _code_run_by(fn, translator)) in self.results:
            translator.push(self._result_of(code, translator))
            return
        depth = len(translator.stack)
        try:
            super().on_call(call, translator, fn, args, kwargs)
        except (ObservedException, RestartAnalysis):
            raise  # these are control flow, not breaks
        except Exception as error:  # Dynamo reports a break with many classes of error
            if not self.can_step_in(translator.f_code, str(translator.f_globals.get("__name__"))):
                raise
            self.note(error)
            if found := self.explain(error):
                self.breaks.append(found)
            site = (translator.f_code, translator.lineno)
            self._stepped_over[site] += 1
            if self._stepped_over[site] > _MOST_STEPS_OVER_ONE_LINE:
                raise StopTracing from None
            del translator.stack[depth:]
            translator.push(Placeholder())

    def _on_inline(self, inline: Callable[..., Any], parent: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
        code = fn.get_code() if hasattr(fn, "get_code") else None
        if code not in self.results:
            return inline(parent, fn, *args, **kwargs)
        return ConstantVariable.create(None) if code.co_name == "__init__" else self._result_of(code, parent)

    def _result_of(self, code: Any, translator: Any) -> Any:
        # The results are inputs of the traced frame, so Dynamo wraps them as it would any other.
        return translator.output.root_tx.symbolic_locals["results"].items[self.results.index(code)]


def _code_run_by(fn: Any, translator: Any) -> types.CodeType | None:
    callee = operand(fn, translator)
    return None if callee.method else callee.code


def _trace(
    watch: _Exact,
    function: Callable[..., object],
    variables: Iterable[object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    results: Sequence[object],
    dynamic: bool | None,
) -> DryRun:
    with quiet(), fresh_dynamo(), watch.installed():
        question = torch.compile(with_own_code(_traced_entry), backend="eager", fullgraph=True, dynamic=dynamic)
        try:
            _outside_tracing(question, function, tuple(variables), tuple(args), dict(kwargs), list(results))
        except StopTracing:
            pass
        except Exception as error:  # Dynamo reports a break with many classes of error
            if found := watch.explain(error):
                watch.breaks.append(found)
            elif watch.codes:
                raise
            else:
                raise NotTraced(str(error)) from error
    if not watch.codes:
        raise NotTraced
    return DryRun(tuple(watch.breaks), frozenset(watch.lines), frozenset(watch.codes))


def _outside_tracing(function: Callable[..., object], *args: object) -> None:
    """Call the function outside any `sys.settrace` callback, where Dynamo skips all frames from Python 3.12 on."""
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        sys.call_tracing(function, args)
    finally:
        sys.settrace(tracer)
