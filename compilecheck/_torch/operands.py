"""Maps Dynamo's variable trackers back to the live objects that they stand for."""

import contextlib
import re
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.eval_frame import DisableContext, OptimizedModule
from torch._dynamo.variables.lazy import LazyVariableTracker
from torch._dynamo.variables.misc import UnknownVariable
from torch._dynamo.variables.tensor import DataPtrVariable, UntypedStorageVariable

from ..model.breaks import Role
from ..model.log import may_raise
from . import custom_ops

UNAVAILABLE: Any = object()
CARRIED = "carried_variables"
"""A resumed trace receives the real frame's variables through this parameter."""
_CARRIED_SOURCE = re.compile(rf"L\['{CARRIED}'\]\[\d+\]|L\['___stack\d+'\]")
"""Dynamo's own resume functions get what was on the stack at the graph break."""


class Placeholder(UnknownVariable):  # type: ignore[misc]
    """Stands for the result of a call that was stepped over."""


@dataclass(frozen=True)
class Operand:
    role: Role
    live: Any = UNAVAILABLE
    """This is the object itself or, when it exists only inside the trace, its class."""
    method: str | None = None
    carried: bool = False

    @property
    def code(self) -> types.CodeType | None:
        """Return the Python code, if any, that a call of the live object runs: a function's, or an `__init__`'s."""
        function = self.live.__init__ if isinstance(self.live, type) else self.live  # type: ignore[misc]
        return function.__code__ if isinstance(function, types.FunctionType) else None


# NumpyNdarrayVariable is a TensorVariable, so it comes first.
_ROLES = (
    (Placeholder, Role.PLACEHOLDER),
    (DataPtrVariable, Role.ADDRESS),
    (UntypedStorageVariable, Role.STORAGE),
    (variables.SymNodeVariable, Role.SYMBOL),
    (variables.NumpyNdarrayVariable, Role.ARRAY),
    (variables.TensorVariable, Role.TENSOR),
)


def operand(tracker: Any, translator: Any) -> Operand:
    tracker = _unwrapped(tracker)
    for tracker_type, role in _ROLES:
        if issubclass(type(tracker), tracker_type):
            return Operand(role)
    if method := _method_name(tracker):
        receiver = operand(tracker.obj, translator)
        if not isinstance(receiver.live, types.ModuleType):
            return Operand(receiver.role, receiver.live, method, receiver.carried)
    live = live_value(tracker, translator)
    if live is UNAVAILABLE:
        live = _python_type(tracker)
    return Operand(_role_of(live), live, carried=bool(_CARRIED_SOURCE.fullmatch(_source_name(tracker))))


def flattened(trackers: Iterable[Any], depth: int = 2) -> Iterator[Any]:
    """Yield the trackers, and what the lists and tuples among them hold."""
    for tracker in map(_unwrapped, trackers):
        yield tracker
        if depth and issubclass(type(tracker), variables.lists.BaseListVariable):
            yield from flattened(tracker.items[:16], depth - 1)


def live_value(tracker: Any, translator: Any) -> Any:
    tracker = _unwrapped(tracker)
    if issubclass(type(tracker), LazyVariableTracker):
        return tracker.peek_value()
    fields = vars(tracker)
    if issubclass(type(tracker), variables.FunctoolsPartialVariable):
        return live_value(tracker.func, translator)
    for name in ("wrapper_obj", "value", "fn"):
        if fields.get(name) is not None:
            return fields[name]
    if source := _source_name(tracker):
        output = translator.output
        with may_raise(f"Reading {source}"):  # the trace may have changed it, or it may need a guard's helper
            return eval(source, {"L": output.local_scope, "G": output.global_scope})  # as guards read it
    with may_raise("Reading an operand as a constant"), contextlib.suppress(NotImplementedError):  # it is none
        return tracker.as_python_constant()
    return UNAVAILABLE


def is_disabled(function: Any) -> bool:
    """Return whether calling this goes through `torch.compiler.disable`."""
    if isinstance(function, OptimizedModule):
        return isinstance(function.dynamo_ctx, DisableContext)
    if isinstance(function, torch.nn.Module):
        function = getattr(function, "forward", None)
    if isinstance(function, types.MethodType):
        function = function.__func__
    return isinstance(function, types.FunctionType) and bool(vars(function).get("_torchdynamo_disable"))


def _role_of(live: Any) -> Role:
    if isinstance(live, torch.Tensor):
        return Role.TENSOR
    if custom_ops.name_of(live):
        return Role.OP
    return Role.DISABLED if is_disabled(live) else Role.OBJECT


def _unwrapped(tracker: Any) -> Any:
    # `isinstance` would realize a lazy tracker, which installs guards and may itself break.
    return tracker.unwrap() if issubclass(type(tracker), LazyVariableTracker) else tracker


def _method_name(tracker: Any) -> str | None:
    """Return the name of a method that Dynamo looked up but has no Python code for."""
    fields = vars(tracker)
    if "obj" not in fields:
        return None
    if "descriptor" in fields:  # 2.13 and later
        return str(fields["descriptor"].__name__)
    name = fields.get("name") or fields.get("method_name")
    return name if isinstance(name, str) else None


def source_text(source: Any) -> str:
    """Return the expression by which guards reach a value, such as `L['x'].size()[0]`."""
    try:
        return str(source.name() if callable(source.name) else source.name)  # a method in older releases
    except NotImplementedError:
        return ""


def _source_name(tracker: Any) -> str:
    source = vars(tracker).get("source")
    return source_text(source) if source else ""


def _python_type(tracker: Any) -> Any:
    with may_raise("Asking for an operand's type"), contextlib.suppress(NotImplementedError):  # it is unknown
        return tracker.python_type()
    return UNAVAILABLE
