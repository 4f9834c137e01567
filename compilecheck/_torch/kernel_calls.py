"""Sees each call of an `autograd.Function` or an op that a program makes from Python, before autograd does."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

from .gpu import is_capturing
from .own_code import never_a_frame

OnCall = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Gets the Function or the op, a function that makes the call, and the call's arguments."""


def intercept(on_function: OnCall, on_op: OnCall, is_wanted_op: Callable[[Any], bool]) -> None:
    """Install the hooks for the rest of the process. Names that were bound to an `apply` earlier do not get them."""
    apply = vars(torch.autograd.Function)["apply"]  # a class method, which is native in newer releases

    @functools.wraps(torch.autograd.Function.apply)
    @never_a_frame
    def intercepted(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        return on_function(cls, apply.__get__(None, cls), args, kwargs)

    torch.autograd.Function.apply = classmethod(intercepted)
    for kind in (OpOverload, OpOverloadPacket):
        kind.__call__ = _intercepted_call(kind.__call__, on_op, is_wanted_op)


def _intercepted_call(call: Any, on_op: OnCall, is_wanted: Callable[[Any], bool]) -> Any:
    @functools.wraps(call)
    @never_a_frame
    def intercepted(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        return on_op(op, functools.partial(call, op), args, kwargs) if is_wanted(op) else call(op, *args, **kwargs)

    return intercepted


def packet_name(op: Any) -> str:
    """Return `namespace::name`, without the overload."""
    return str(op._qualified_op_name if isinstance(op, OpOverloadPacket) else op._schema.name)


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def is_plain_call() -> bool:
    """Return whether tensors can be read now without changing what a tracer, a transform or a CUDA graph sees."""
    is_traced = torch._C._len_torch_dispatch_stack() or torch.jit.is_tracing() or torch.compiler.is_compiling()
    return not (is_traced or is_capturing() or torch._C._are_functorch_transforms_active())


def has_compiled() -> bool:
    utils = sys.modules.get("torch._dynamo.utils")
    return bool(utils and utils.counters["stats"]["unique_graphs"])
