"""Observes a program's own `torch.compile` calls, without changing what they do."""

import contextlib
import dataclasses
import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, Protocol
from unittest import mock

import torch
from torch._dynamo import convert_frame, decorators, eval_frame, trace_rules
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.utils import orig_code_map

from ..model.events import Skip, Switch
from .call_stack import CALLBACK_CODE, Stack, callback_frame, caller_of_hook, stack_above
from .graph_cache import CachedGraph, LastGuard
from .live_watch import BREAKS, LiveWatch
from .own_code import never_a_frame
from .recompiles import FailedGuard, OwnGraphs, Recompile, RecompileLog
from .watch import TracedBreak

_UNCOMPILED_STANCES = ("force_eager", "eager_on_recompile")
_PROBING = "compilecheck_is_probing"
"""The flag is kept on the thread, since under `run` the program and the watcher each have a copy of compilecheck."""


@dataclass(frozen=True)
class FrameOffered:
    """Dynamo has been offered a frame that is not in its skip list."""

    code: CodeType
    why_skipped: Skip | None
    callback: object
    stack: Callable[[], Stack]


@dataclass(frozen=True)
class FrameCompiled:
    code: CodeType
    """This is a function's own code, or that of its remainder after a graph break."""
    closure: tuple[int, ...]
    """These ids tell apart the functions that share this code."""
    callback: object
    stack: Stack
    watch: LiveWatch
    breaks: tuple[TracedBreak, ...]
    recompiles: tuple[Recompile, ...]
    cause: FailedGuard | None
    is_past_limit: bool
    graph: CachedGraph | None
    error: Exception | None
    raises: bool
    """The error goes to the caller, as under `fullgraph=True`."""
    count_runs: Callable[[LastGuard], None]

    @property
    def stops_callees(self) -> bool:
        """Return whether Dynamo also gives up on the functions that the frame calls."""
        is_at_limit = any(recompile.limit is not None for recompile in self.recompiles)
        return is_at_limit or getattr(self.error, "frame_exec_strategy", None) is not None


@dataclass(frozen=True)
class CompiledCall:
    """The program is calling what `torch.compile` returned."""

    callback: object
    _wrapper: FrameType

    def code(self) -> CodeType | None:
        return getattr(self._wrapper.f_locals.get("fn"), "__code__", None)

    def stack(self) -> Stack:
        stack = stack_above(self._wrapper)
        return stack if stack.call else dataclasses.replace(stack, call=self._wrapper)


class Listener(Protocol):
    def own_graphs(self, code: CodeType) -> OwnGraphs | None: ...
    def on_offered(self, offered: FrameOffered) -> None: ...
    def on_compiled(self, compiled: FrameCompiled) -> None: ...
    def on_switched_off(self, switch: Switch) -> None: ...
    def on_own_error(self, error: Exception) -> None: ...


class CompileObserver:
    """Reports the compiles of every thread to a listener. Its hooks lie beneath where Dynamo inspects its callers."""

    def __init__(self) -> None:
        self.listener: Listener | None = None
        self._hooks = contextlib.ExitStack()
        self._ticks: weakref.WeakKeyDictionary[object, list[LastGuard]] = weakref.WeakKeyDictionary()
        self._on_called: Callable[[CompiledCall], None] | None = None
        self._sees_calls = False

    def install(self) -> None:
        self._patch(convert_frame, "_compile", self._on_compile)
        self._patch(trace_rules, "check", self._on_check)
        self._patch(eval_frame, "_optimize", self._on_optimize)
        self._patch(decorators, "DynamoStance", self._on_stance)
        if eval_frame._stance.stance in _UNCOMPILED_STANCES:
            self._see_calls()

    def follow(self, on_called: Callable[[CompiledCall], None], on_reset: Callable[[CodeType], None]) -> None:
        """Also report each compiled call, and each code object whose graphs the program drops."""

        def reset(reset_code: Any, listener: Listener, code: CodeType) -> None:
            reset_code(code)
            with guarded(listener):
                on_reset(code)

        self._on_called = on_called
        self._see_calls()
        self._patch(torch._dynamo, "reset_code", reset)
        self._patch(eval_frame, "reset_code", reset)

    def stop_counting_calls(self) -> None:
        self._ticks.clear()

    def remove(self) -> None:
        self.listener = None
        self._hooks.close()

    def _patch(self, module: Any, name: str, replacement: Callable[..., Any]) -> None:
        original = getattr(module, name)

        @functools.wraps(original, updated=())
        @never_a_frame
        def routed(*args: Any, **kwargs: Any) -> Any:
            if self.listener is None or is_probing():
                return original(*args, **kwargs)
            return replacement(original, self.listener, *args, **kwargs)

        self._hooks.enter_context(mock.patch.object(module, name, routed))

    def _on_compile(self, compile_frame: Any, listener: Listener, code: CodeType, *args: Any, **kwargs: Any) -> Any:
        watch, log, result, error = LiveWatch(), RecompileLog(), None, None
        options: dict[str, Any] = {}
        with contextlib.ExitStack() as hooks:
            with guarded(listener):
                options = inspect.signature(compile_frame).bind(code, *args, **kwargs).arguments
                log.own, log.is_fullgraph = listener.own_graphs(code), options["one_graph"]
                hooks.enter_context(watch.installed())
                hooks.enter_context(log.installed_for(code))
            try:
                result = compile_frame(code, *args, **kwargs)
                return result
            except Exception as raised:
                error = raised
                raise
            finally:
                hooks.close()
                with guarded(listener):
                    listener.on_compiled(self._outcome(code, options, watch, log, result, error))
                    if watch.own_error:
                        raise watch.own_error
                del error, watch  # an error's traceback holds this frame, and through it the program's tensors

    def _outcome(
        self,
        code: CodeType,
        options: dict[str, Any],
        watch: LiveWatch,
        log: RecompileLog,
        result: Any,
        error: Exception | None,
    ) -> FrameCompiled:
        frame, guarded_code = callback_frame(), getattr(result, "guarded_code", None)
        callback, graph = frame.f_locals["self"], CachedGraph.of(guarded_code) if guarded_code else None
        return FrameCompiled(
            code=code,
            closure=tuple(map(id, options["closure"] or ())),
            callback=callback,
            stack=stack_above(frame),
            watch=watch,
            breaks=tuple(map(_in_own_code, watch.breaks)),
            recompiles=tuple(log.entries),
            cause=log.cause,
            is_past_limit=log.is_past_limit,
            graph=graph,
            error=error,
            raises=error is not None and _reaches_the_caller(error, options),
            count_runs=graph.add_last_guard if graph else functools.partial(self._count_calls, callback),
        )

    def _count_calls(self, callback: object, tick: LastGuard) -> None:
        """Count the calls of the compiled function around an uncompiled frame, which has no guards to count with."""
        self._see_calls()
        self._ticks.setdefault(callback, []).append(tick)

    def _see_calls(self) -> None:
        """Install the hook that runs at every compiled call. That costs time, so it waits until it is needed."""
        if not self._sees_calls:
            self._sees_calls = True
            self._patch(eval_frame, "_callback_from_stance", self._on_call)

    def _on_call(self, choose: Any, listener: Listener, callback: object) -> Any:
        chosen = choose(callback)
        if isinstance(callback, convert_frame.CatchErrorsWrapper):  # `torch.compiler.disable` has none
            if chosen is None:
                listener.on_switched_off(Switch.FORCE_EAGER)
                return chosen
            if chosen is False:  # only the graphs that exist are used
                listener.on_switched_off(Switch.EAGER_ON_RECOMPILE)
            for tick in self._ticks.get(callback, ()):
                tick()
            if self._on_called:
                with guarded(listener):
                    self._on_called(CompiledCall(callback, caller_of_hook()))
        return chosen

    def _on_stance(self, make_stance: Any, _: Listener, *args: Any, **kwargs: Any) -> Any:
        stance = make_stance(*args, **kwargs)
        if stance.stance in _UNCOMPILED_STANCES:
            self._see_calls()
        return stance

    def _on_optimize(self, optimize: Any, listener: Listener, *args: Any, **kwargs: Any) -> Any:
        """Report TORCHDYNAMO_DISABLE, under which `torch.compile` returns its argument and Dynamo sees no call."""
        if os.environ.get("TORCHDYNAMO_DISABLE") == "1" and not kwargs.get("disable"):
            listener.on_switched_off(Switch.DYNAMO_VARIABLE)
        return optimize(*args, **kwargs)

    def _on_check(self, check: Any, listener: Listener, code: Any, *args: Any, **kwargs: Any) -> Any:
        """Report a frame that Dynamo checks against its skip list. It may still skip the frame for another reason."""
        is_in_skip_list = check(code, *args, **kwargs)
        if not is_in_skip_list and (frame := caller_of_hook()).f_code is CALLBACK_CODE:
            with guarded(listener):
                if is_off := torch._dynamo.config.disable:
                    by_variable = os.environ.get("TORCH_COMPILE_DISABLE") == "1"
                    listener.on_switched_off(Switch.COMPILE_VARIABLE if by_variable else Switch.CONFIG)
                why, stack = None if is_off else _why_skipped(code), functools.partial(stack_above, frame)
                listener.on_offered(FrameOffered(code, why, frame.f_locals["self"], stack))
        return is_in_skip_list


def is_probing() -> bool:
    return getattr(threading.current_thread(), _PROBING, False)


def unwatched() -> contextlib.AbstractContextManager[object]:
    """Return a context that hides our own probes' compiles from the observer."""
    return mock.patch.object(threading.current_thread(), _PROBING, True, create=True)


def own_code(code: CodeType) -> CodeType:
    """Return the code of the function that Dynamo rewrote, or cut at a graph break, to get this code."""
    code = orig_code_map.get(code) or code
    remainder = ContinueExecutionCache.generated_code_metadata.get(code)
    return own_code(remainder.code) if remainder else code


def is_remainder(code: CodeType) -> bool:
    return (orig_code_map.get(code) or code) in ContinueExecutionCache.generated_code_metadata


@contextlib.contextmanager
def guarded(listener: Listener) -> Iterator[None]:
    """Send any error of ours to the listener, so that it never reaches the program."""
    try:
        yield
    except Exception as error:
        listener.on_own_error(error)


def _in_own_code(found: TracedBreak) -> TracedBreak:
    frames = tuple(dataclasses.replace(frame, code=own_code(frame.code)) for frame in found.frames)
    return dataclasses.replace(found, frames=frames)


def _reaches_the_caller(error: Exception, options: dict[str, Any]) -> bool:
    is_strict = options["one_graph"] or getattr(options.get("convert_frame_box"), "error_on_graph_break", False)
    return bool(is_strict or not (isinstance(error, BREAKS) or torch._dynamo.config.suppress_errors))


def _why_skipped(code: CodeType) -> Skip | None:
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    if any(not mode.is_infra_mode() and not getattr(mode, "ignore_compile_internals", bool)() for mode in modes):
        return Skip.DISPATCH_MODE
    return Skip.GENERATOR if code.co_flags & inspect.CO_GENERATOR else None
