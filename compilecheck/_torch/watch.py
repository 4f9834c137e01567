"""Watches Dynamo interpret bytecode, to learn which frames and operands it had at a graph break.

Dynamo's messages name the last thing that failed, in words that change with each release.
Its interpreter loop has the whole story: every inlined frame, and each one's live operands.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, MethodType
from typing import Any
from unittest import mock

import torch
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._higher_order_ops.wrap import tag_activation_checkpoint

from ..model.breaks import Action, ErrorKind, Role
from . import errors
from .dispatch import Overload, is_failed_check
from .exposed_writes import exposed_ops
from .operands import UNAVAILABLE, Operand, flattened, live_value, operand, source_text
from .specializing import Specialized, specialized_by

_ACTIONS = (
    (("CALL",), Action.CALL),
    (("POP_JUMP", "JUMP_IF", "TO_BOOL", "UNARY_NOT"), Action.BRANCH),
    (("BEFORE_WITH", "SETUP_WITH", "LOAD_SPECIAL"), Action.ENTER),
    (("IMPORT",), Action.IMPORT),
    (("BINARY_SUBSCR", "BINARY_SLICE"), Action.INDEX),
    (("RETURN",), Action.RETURN),
)
_EXTRA_RECURSION = 1000
"""The hooks add frames to every inlined call, which must not be what overflows the stack."""


@dataclass(frozen=True)
class CachedCall:
    """Describes a call through `functools.lru_cache`, which Dynamo traces as if it were not there."""

    function: Callable[..., object]
    args: tuple[object, ...] | None
    """This is `None` if some argument exists only inside the trace."""
    kwargs: dict[str, object]


@dataclass(frozen=True)
class TracedFrame:
    code: CodeType
    module: str
    line: int
    span: tuple[int, int, int, int] | None = None
    """These are the first line, last line, column and end column of the instruction, from Python 3.11 on."""
    action: Action = Action.OTHER
    callee: Operand | None = None
    operands: tuple[Operand, ...] = ()
    cached_call: CachedCall | None = None
    tensors: tuple[str, ...] = ()
    """These parameters hold tensors."""
    is_remainder: bool = False
    """The frame is the part of a function after a break, whose parameters are whatever was live there."""


@dataclass(frozen=True)
class TracedBreak:
    frames: tuple[TracedFrame, ...]
    error_kind: ErrorKind
    explanation: str
    dynamo_id: str | None
    error: str
    failed_check: bool = False
    needs_capture_setting: bool = False


@dataclass
class Step:
    """Holds an instruction that Dynamo has begun."""

    translator: Any
    stack: list[Any]
    call: tuple[Any, list[Any], dict[str, Any]] | None = None


@dataclass(frozen=True)
class _StepSnapshot:
    """Holds a step as it was when an exception passed, since Dynamo may move on afterwards."""

    step: Step
    instruction: Any
    line: int
    depth: int


@dataclass
class Watch:
    lines: set[tuple[str, int]] = field(default_factory=set)
    codes: set[CodeType] = field(default_factory=set)
    graphs: int = 0
    dtypes: set[torch.dtype] = field(default_factory=set)
    """These are the dtypes of all tensors in the graphs that were handed to a backend."""
    devices: set[str] = field(default_factory=set)
    size_guards: dict[str, str] = field(default_factory=dict)
    """Maps each symbolic size or integer to the last place that added a guard on it."""
    specialized: list[Specialized] = field(default_factory=list)
    has_checkpoint: bool = False
    exposed_ops: dict[Overload, None] = field(default_factory=dict)
    """These mutating ops may be given a tensor that starts inside its storage."""
    backend_raised: bool = False
    needs_fullgraph: bool = False
    """A graph has a size or a number that depends on data, which only `fullgraph=True` captures by default."""
    _steps: list[Step] = field(default_factory=list)
    _origin: tuple[BaseException, list[_StepSnapshot]] | None = None

    def explain(self, error: BaseException) -> TracedBreak | None:
        """Return the break that `error` reports, or `None` if it did not come from tracing."""
        if self.backend_raised or not self._descends_from_origin(error):
            return None
        return self.break_at_origin(error)

    def frames_now(self) -> tuple[TracedFrame, ...]:
        return tuple(_traced_frame(_snapshot_of(step)) for step in self._steps)

    def break_at_origin(self, error: BaseException) -> TracedBreak:
        assert self._origin is not None
        return TracedBreak(
            frames=tuple(map(_traced_frame, self._origin[1])),
            error_kind=errors.error_kind(error),
            failed_check=any(map(is_failed_check, errors.chain(error))),
            needs_capture_setting=errors.needs_capture_setting(error),
            explanation=errors.explanation(error),
            dynamo_id=errors.break_id(error),
            error=errors.full_text(error),
        )

    @contextlib.contextmanager
    def installed(self) -> Iterator["Watch"]:
        limit = sys.getrecursionlimit()
        with contextlib.ExitStack() as stack:
            sys.setrecursionlimit(limit + _EXTRA_RECURSION)
            stack.callback(sys.setrecursionlimit, limit)
            stack.enter_context(hook(InstructionTranslatorBase, "step", self.on_step))
            stack.enter_context(hook(InstructionTranslatorBase, "call_function", self.on_call))
            stack.enter_context(hook(InstructionTranslatorBase, "exception_handler", self._on_raise))
            stack.enter_context(hook(OutputGraph, "call_user_compiler", self.on_graph))
            stack.enter_context(hook(torch._dynamo.utils, "run_node", self._on_node))
            yield self

    def on_step(self, step: Callable[..., bool], translator: Any) -> bool:
        self._steps.append(Step(translator, translator.stack[:]))
        self.codes.add(translator.f_code)
        try:
            return step(translator)
        except Exception as error:
            self.note(error)
            raise
        finally:
            self._steps.pop()
            # The jump that ends a loop carries the line of the body's last statement, run or not.
            if not translator.current_instruction.opname.startswith(("JUMP", "EXTENDED_ARG")):
                self.lines.add((translator.f_code.co_filename, translator.lineno))

    def on_call(self, call: Callable[..., None], translator: Any, fn: Any, args: Any, kwargs: Any) -> None:
        if self._steps and self._steps[-1].call is None:
            self._steps[-1].call = (fn, list(args), dict(kwargs))
        call(translator, fn, args, kwargs)

    def _on_node(self, run: Callable[..., Any], tracer: Any, node: Any, args: Any, kwargs: Any, *rest: Any) -> Any:
        self.specialized += specialized_by(node.target, args, kwargs)
        return run(tracer, node, args, kwargs, *rest)

    def note(self, error: BaseException) -> None:
        """Remember where an exception first appeared; outer frames only pass it on or wrap it."""
        if isinstance(error, RestartAnalysis):
            return
        # A `finally` or `with` block raises the traced exception again as a new object.
        reraised = self._origin and self._steps[-1].translator.current_instruction.opname == "RERAISE"
        if self._origin and (reraised or self._descends_from_origin(error)):
            self._origin = (error, self._origin[1])
        else:
            self._origin = (error, [_snapshot_of(step) for step in self._steps])

    def _descends_from_origin(self, error: BaseException) -> bool:
        return self._origin is not None and any(link is self._origin[0] for link in errors.chain(error))

    def _on_raise(self, handle: Callable[..., None], translator: Any, error: BaseException) -> None:
        if self._steps:
            self.note(error)
        handle(translator, error)

    def on_graph(self, compile_graph: Callable[..., Any], output: Any, graph: Any, *rest: Any) -> Any:
        self.graphs += 1
        for module in graph.modules():
            for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
                self.has_checkpoint |= node.target is tag_activation_checkpoint
                self.exposed_ops |= dict.fromkeys(exposed_ops(node, graph.graph))
                if isinstance(value := node.meta.get("example_value"), torch.Tensor):
                    self.dtypes.add(value.dtype)
                    self.devices.add(str(value.device))
        settings = torch._dynamo.config
        if not (settings.capture_dynamic_output_shape_ops and settings.capture_scalar_outputs):
            self.needs_fullgraph |= any(
                "unbacked_bindings" in node.meta for node in graph.graph.nodes if node.op != "placeholder"
            )
        for guard in output.shape_env.guards:
            for symbol in guard.expr.free_symbols:
                for source in output.shape_env.var_to_sources.get(symbol, ()):
                    self.size_guards[source_text(source)] = str(guard.sloc)
        try:
            return compile_graph(output, graph, *rest)
        except Exception as error:
            self.backend_raised = not isinstance(error, RestartAnalysis)
            self.graphs -= not self.backend_raised
            raise


def hook(owner: Any, name: str, replacement: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Route this thread's calls of `owner.name` through `replacement(original, ...)`.

    Raises `AttributeError` if a release has moved it, so that a lost hook never reads as a pass.
    """
    original, thread = getattr(owner, name), threading.get_ident()

    def routed(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    return mock.patch.object(owner, name, routed)


def action_of(opname: str) -> Action:
    return next((action for prefixes, action in _ACTIONS if opname.startswith(prefixes)), Action.OTHER)


def _snapshot_of(step: Step) -> _StepSnapshot:
    translator = step.translator
    return _StepSnapshot(step, translator.current_instruction, translator.lineno, len(translator.stack))


def _traced_frame(snapshot: _StepSnapshot) -> TracedFrame:
    translator, opname = snapshot.step.translator, snapshot.instruction.opname
    action = action_of(opname)
    callee, cached_call = None, None
    if snapshot.step.call and action is Action.CALL:
        fn, args, kwargs = snapshot.step.call
        callee, trackers = operand(fn, translator), [*args, *kwargs.values()]
        cached_call = _cached_call(callee, args, kwargs, translator)
    else:
        trackers = snapshot.step.stack[snapshot.depth :] or snapshot.step.stack[-1:]
        if action is Action.IMPORT or opname.startswith(("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")):
            trackers = []
    positions = getattr(snapshot.instruction, "positions", None)
    return TracedFrame(
        code=translator.f_code,
        module=str(translator.f_globals.get("__name__", "")),
        line=snapshot.line,
        span=tuple(positions) if positions and None not in positions else None,
        action=action,
        callee=callee,
        operands=tuple(operand(tracker, translator) for tracker in flattened(trackers)),
        cached_call=cached_call,
        tensors=tuple(name for name in _parameters(translator.f_code) if _holds_tensors(translator, name)),
        is_remainder=translator.f_code in ContinueExecutionCache.generated_code_metadata,
    )


def _parameters(code: CodeType) -> list[str]:
    arguments = inspect.getargs(code)
    return [name for name in (*arguments.args, arguments.varargs, arguments.varkw) if name]


def _holds_tensors(translator: Any, name: str) -> bool:
    trackers = [translator.symbolic_locals[name]] if name in translator.symbolic_locals else []
    return any(operand(tracker, translator).role is Role.TENSOR for tracker in flattened(trackers))


def _cached_call(callee: Operand, args: Any, kwargs: Any, translator: Any) -> CachedCall | None:
    wrapper = callee.live.__func__ if type(callee.live) is MethodType else callee.live
    if callee.method or not isinstance(wrapper, functools._lru_cache_wrapper):
        return None
    receiver = (callee.live.__self__,) if wrapper is not callee.live else ()
    values = (*receiver, *(live_value(tracker, translator) for tracker in args))
    keywords = {name: live_value(tracker, translator) for name, tracker in kwargs.items()}
    known = not any(value is UNAVAILABLE for value in (*values, *keywords.values()))
    return CachedCall(wrapper.__wrapped__, values if known else None, keywords)
