"""Makes Dynamo try to trace each call into adapted code, and start again with the call as one op if that fails."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, NoReturn, Protocol

import torch
from torch._dynamo import exc, symbolic_convert, variables
from torch._dynamo.bytecode_transformation import create_instruction
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource

from ...model.errors import CannotAdapt
from ...model.log import log_error
from ..triton_launches import with_fp32_floats_for
from ..wrapping.trace import Trace
from .calls import TracedCall, variable_for

Variable = Any
_PROLOGUE = ("MAKE_CELL", "COPY_FREE_VARS", "RESUME")
_VARARGS, _VARKEYWORDS = 0x04, 0x08


class Adapter(Protocol):
    def covers(self, thing: object) -> bool:
        """Return whether the function, the Function, the module or the code object has been adapted."""

    def call_as_op(self, call: TracedCall) -> Variable:
        """Put the call into the graph, and return its result. Raise `CannotAdapt` if that would not be right."""


def install(adapter: Adapter) -> None:
    """Hook Dynamo. This raises `AttributeError`, and changes nothing, if it lacks a method that is hooked."""
    hooks = _Hooks(adapter)
    replacements = [
        (owner, name, _before(getattr(owner, name), hook))
        for owner, name, hook in (
            (variables.AutogradFunctionVariable, "call_apply", hooks.on_apply),
            (variables.UserFunctionVariable, "call_function", hooks.on_function),
            (variables.SkipFunctionVariable, "call_function", hooks.on_skipped_function),
            (variables.functions.TritonKernelVariable, "call_function", hooks.on_triton_launch),
            (OutputGraph, "_call_user_compiler", hooks.on_backend),
        )
    ]
    # The base class's `step` is looked up at each call, since `trace` hooks it too.
    step = _before(lambda tx: symbolic_convert.InstructionTranslatorBase.step(tx), hooks.on_step)
    for owner, name, replacement in (*replacements, (symbolic_convert.InstructionTranslator, "step", step)):
        setattr(owner, name, replacement)


def _before(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(functools.partial(original, *args, **kwargs), *args, **kwargs)

    return hooked


class _Hooks:
    """Each hook gets a function that does what Dynamo would have done, and then that function's arguments."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    def on_apply(
        self, proceed: Callable[[], Variable], variable: Variable, tx: Any, args: Any, kwargs: Any
    ) -> Variable:
        function = variable.fn_cls
        if not self._adapter.covers(function) or _is_within(tx, "Function"):
            return proceed()
        # Its authors have said that it is not to be traced.
        if _is_within(tx, "disable"):
            _opaque(tx)[function] = None
        if function not in _opaque(tx):
            Trace(tx).for_this_attempt("traced")[function] = None
        with _within(tx, "Function"):
            return self._traced_or_opaque(proceed, TracedCall(tx, function, args, kwargs))

    def on_function(self, proceed: Callable[[], Variable], variable: Variable, tx: Any, args: Any, kwargs: Any) -> Any:
        function = variable.fn
        if not self._adapter.covers(function) or _is_within(tx, "Function"):
            return proceed()
        receiver = variable.self_args()
        source = None if receiver else variable.source
        return self._call(proceed, TracedCall(tx, function, [*receiver, *args], kwargs), source)

    def on_skipped_function(
        self, proceed: Callable[[], Any], variable: Variable, tx: Any, args: Any, kwargs: Any
    ) -> Any:
        if not self._adapter.covers(variable.value) or _is_within(tx, "Function"):
            return proceed()
        return self._call(proceed, TracedCall(tx, variable.value, args, kwargs), variable.source)

    def on_triton_launch(
        self, proceed: Callable[[], Variable], variable: Variable, tx: Any, args: Any, kwargs: Any
    ) -> Any:
        if _is_within(tx, "disable"):
            raise exc.Unsupported("It launches a Triton kernel under `torch.compiler.disable`.")
        return proceed()

    def on_backend(self, proceed: Callable[[], Any], output: Any, *args: Any) -> Any:
        """Dynamo traces some Functions that AOTAutograd then refuses, such as one whose backward writes to a leaf."""
        try:
            return proceed()
        except exc.BackendCompilerFailed:
            if traced := Trace(output.root_tx).for_this_attempt("traced"):
                _restart(output.root_tx, *traced)
            raise

    def on_step(self, proceed: Callable[[], bool], tx: Any) -> bool:
        """Treat the frame that `torch.compile` was given as any other call, if it is adapted code."""
        at = tx.instruction_pointer
        if at is None or not tx.one_graph or (opname := tx.instructions[at].opname) in _PROLOGUE:
            return proceed()
        if tx.f_code in _opaque(tx):
            tx.push(self._as_op(_call_of_frame(tx)))
            try:
                tx.RETURN_VALUE(create_instruction("RETURN_VALUE"))
            except symbolic_convert.ReturnValueOp:
                return False
        try:
            return proceed()
        except (exc.Unsupported, exc.TorchRuntimeError, exc.UserError):
            owners = tx.f_code, sys.modules.get(tx.f_globals.get("__name__"))
            is_plain = set(tx.f_code.co_freevars) <= {"__class__"} and not opname.startswith("RETURN")
            if is_plain and any(map(self._adapter.covers, owners)):
                _restart(tx, tx.f_code)
            raise

    def _call(self, proceed: Callable[[], Variable], call: TracedCall, source: Any) -> Variable:
        tx, function = call.translator, call.function
        is_disabled = getattr(function, "_torchdynamo_disable", False)
        # Dynamo guards a function's code, and those of its cells that it reads while tracing it.
        if source and (is_disabled or (function in _opaque(tx) and getattr(function, "__closure__", None))):
            install_guard(source.make_guard(GuardBuilder.ID_MATCH))
        if not is_disabled or not (inner := getattr(function, "_torchdynamo_orig_callable", None)):
            return self._traced_or_opaque(proceed, call)
        variable = variable_for(tx, inner, source and AttrSource(source, "_torchdynamo_orig_callable"))
        with _within(tx, "disable"):
            return self._traced_or_opaque(lambda: variable.call_function(tx, call.args, call.kwargs), call)

    def _traced_or_opaque(self, proceed: Callable[[], Variable], call: TracedCall) -> Variable:
        if call.function in _opaque(call.translator):
            return self._as_op(call)
        try:
            return proceed()
        except (exc.RestartAnalysis, exc.ObservedException):
            raise
        except Exception as error:  # Dynamo fails in many ways, and the real call shows whether the code is at fault
            log_error(f"Tracing {call.name}", error)
            _restart(call.translator, call.function)

    def _as_op(self, call: TracedCall) -> Variable:
        """A refusal is a graph break, so an adapted caller becomes the op in its place."""
        try:
            return self._adapter.call_as_op(call)
        except CannotAdapt as refusal:
            raise exc.Unsupported(str(refusal)) from refusal


def _opaque(tx: Any) -> dict[object, None]:
    """Return what this compile has failed to trace. Other compiles try again, so that no graph depends on another."""
    return Trace(tx).for_this_compile("opaque")


def _restart(tx: Any, *untraceable: object) -> NoReturn:
    _opaque(tx).update(dict.fromkeys(untraceable))
    tx.speculation_log.clear()
    raise exc.RestartAnalysis(restart_reason=f"compilecheck.adapt makes an op of each of {untraceable!r}") from None


def _is_within(tx: Any, what: str) -> bool:
    return bool(Trace(tx).for_this_attempt("within").get(what))


@contextmanager
def _within(tx: Any, what: str) -> Iterator[None]:
    depths = Trace(tx).for_this_attempt("within")
    depths[what] = depths.get(what, 0) + 1
    try:
        yield
    finally:
        depths[what] -= 1


def _call_of_frame(tx: Any) -> TracedCall:
    code = tx.f_code
    function = FunctionType(code, tx.f_globals, closure=getattr(tx, "closure", None))
    function.__qualname__ = getattr(code, "co_qualname", code.co_name)

    def argument(name: str) -> Variable:
        variable = tx.symbolic_locals[name]
        return tx.output.side_effects.load_cell(variable) if name in code.co_cellvars else variable

    names = iter(code.co_varnames)
    args = [argument(next(names)) for _ in range(code.co_argcount)]
    kwargs = {name: argument(name) for name in (next(names) for _ in range(code.co_kwonlyargcount))}
    call = TracedCall(tx, function, args, kwargs)
    if code.co_flags & _VARARGS:
        args += call.items_of(argument(next(names)))
    if code.co_flags & _VARKEYWORDS:
        kwargs |= call.entries_of(argument(next(names)))
    return call


def pass_floats_as_triton_does(covers: Callable[[object], bool], adapted: Callable[[], object]) -> None:
    """Have inductor give an adapted Triton kernel its Python floats as fp32. It would otherwise make them fp64."""
    if not torch.cuda.is_available():
        return
    from torch._inductor.codecache import FxGraphHashDetails

    def describe(proceed: Callable[[], None], details: Any, *args: Any, **kwargs: Any) -> None:
        proceed()
        details.compilecheck_adapted = adapted()  # the key of torch's caches is a pickle of these details

    with_fp32_floats_for(covers).start()
    FxGraphHashDetails.__init__ = _before(FxGraphHashDetails.__init__, describe)
