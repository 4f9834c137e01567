"""Converts a traced graph break, with its live callee and operands, into the model's plain data."""

import _collections_abc
import builtins
import functools
import inspect
import sys
import types
from collections.abc import Iterable
from typing import Any

from ..._torch import custom_ops, visibility
from ..._torch.operands import UNAVAILABLE, Operand
from ..._torch.watch import TracedBreak, TracedFrame
from ...model.breaks import Break, Operation, Role, TraceStart, Value
from ...model.code import Owner
from ..target.describe import Describer, Place

_LOWEST_ADDRESS = 2**24
_BUILT_IN_TYPES = {
    kind for module in (builtins, types, _collections_abc) for kind in vars(module).values() if isinstance(kind, type)
}


def describe_break(
    describer: Describer, traced: TracedBreak, places: Iterable[Place], trace_start: TraceStart
) -> Break:
    """Describe a break. `places` is the whole stack: the real frames above the trace's start, then the traced ones."""
    blamed = next(
        (frame for frame in reversed(traced.frames) if describer.owner(frame.code.co_filename).can_be_blamed),
        traced.frames[0],
    )
    return Break(
        stack=describer.stack(places),
        operation=_operation(describer, blamed),
        innermost=_operation(describer, traced.frames[-1]),
        error_kind=traced.error_kind,
        explanation=traced.explanation,
        dynamo_id=traced.dynamo_id,
        error=traced.error,
        trace_start=trace_start,
        failed_check=traced.failed_check,
        needs_capture_setting=traced.needs_capture_setting,
        skips_autograd=visibility.skips_autograd(),
    )


def _operation(describer: Describer, frame: TracedFrame) -> Operation:
    callee = _value(describer, frame.callee, called=True) if frame.callee else None
    operands = dict.fromkeys(_value(describer, operand, called=False) for operand in frame.operands)
    return Operation(frame.action, callee, tuple(operands))


def _value(describer: Describer, operand: Operand, *, called: bool) -> Value:
    live, method = operand.live, operand.method
    if live is UNAVAILABLE:
        return Value(operand.role, method=method)
    if operand.role is Role.OP and (name := custom_ops.name_of(live)):
        definition = describer.definition(custom_ops.implementation(live))
        fake = custom_ops.registered_fake(name)
        return Value(
            Role.OP,
            (name,),
            has_fake=custom_ops.has_fake(name),
            fake=describer.definition(fake) if fake else None,
            missing_defaults=tuple(custom_ops.missing_defaults(name).items()),
            definition=definition,
        )
    if operand.role is Role.DISABLED:
        return Value(Role.DISABLED, definition=describer.definition(live))
    while isinstance(live, functools.partial):
        live = live.func
    receiver = live.__self__ if type(live) in (types.MethodType, types.BuiltinMethodType) else None
    if receiver is not None and not isinstance(receiver, types.ModuleType) and not live.__module__:
        live, method = receiver, live.__name__
    names = _names(live)
    return Value(
        operand.role,
        names,
        method,
        native=called and _is_native(live, method),
        is_class=isinstance(live, type),
        foreign=_is_foreign(live),
        large=type(live) is int and live >= _LOWEST_ADDRESS,
        library=_library(describer, names[0]),
        carried=operand.carried,
    )


def _library(describer: Describer, name: str) -> str | None:
    package = name.partition(".")[0]
    module = sys.modules.get(package)
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    return package if file and describer.owner(file) is Owner.LIBRARY else None


def _names(live: Any) -> tuple[str, ...]:
    for name in ("stdout", "stderr"):
        if live is getattr(sys, name) or live is getattr(sys, f"__{name}__"):
            return (f"sys.{name}",)
    if isinstance(live, types.ModuleType):
        return (live.__name__,)
    if type(live) in (types.FunctionType, types.MethodType, types.BuiltinFunctionType):
        name = live.__name__ if type(live) is types.BuiltinFunctionType else live.__qualname__
        return (f"{live.__module__}.{name}",)
    kind = live if isinstance(live, type) else type(live)
    return tuple(f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__[:-1] or (kind,))


def _is_foreign(live: Any) -> bool:
    if type(live) is types.BuiltinFunctionType:
        return live.__module__ is None
    kind = live if isinstance(live, type) else type(live)
    return kind.__module__ == "builtins" and kind not in _BUILT_IN_TYPES


def _is_native(live: Any, method: str | None) -> bool:
    if method is None and inspect.isroutine(live) and type(live).__module__ == "builtins":
        return type(live) not in (types.FunctionType, types.MethodType)
    if not isinstance(live, type):
        return _is_compiled(type(live), method or "__call__")
    return any(_is_compiled(live, name) for name in ((method,) if method else ("__new__", "__init__")))


def _is_compiled(kind: type, name: str) -> bool:
    """Return whether an extension provides the method. Inheriting it from `dict` or from torch does not count."""
    provider = next((base for base in kind.__mro__ if name in vars(base)), object)
    if provider in _BUILT_IN_TYPES or provider.__module__.partition(".")[0] == "torch":
        return False
    attribute = vars(provider)[name]
    attribute = getattr(attribute, "__func__", attribute)
    return callable(attribute) and not isinstance(attribute, types.FunctionType | functools._lru_cache_wrapper)
