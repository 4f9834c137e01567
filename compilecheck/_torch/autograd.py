"""Intercepts op calls before autograd does, and reads which backward autograd has for them."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode

from .custom_ops import is_foreign
from .dispatch import Arguments, Overload, is_composite, named

OnOp = Callable[[Overload, Arguments], Any]


class OpCalls(TorchFunctionMode):  # type: ignore[misc]
    """Passes each custom op call from Python code to `on_op`, which then makes the call."""

    def __init__(self, on_op: OnOp, on_backward: Callable[[Any], None]) -> None:
        """`on_backward` gets the tensors that each backward pass has started from, once it has run."""
        super().__init__()
        self._on_op, self._on_backward = on_op, on_backward

    def paused(self) -> contextlib.AbstractContextManager[object]:
        """Return a context without this mode, which makes each of torch's functions several times slower."""
        is_active = torch.overrides._get_current_function_mode() is self
        return torch.overrides._pop_mode_temporarily() if is_active else contextlib.nullcontext()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, op = kwargs or {}, function
        if isinstance(op, OpOverloadPacket) and is_foreign(name := op._qualified_op_name):
            op = getattr(op, torch._C._jit_resolve_packet(name, *args, **kwargs))
        if isinstance(op, OpOverload) and is_foreign(op.name()) and not is_composite(op):
            return self._on_op(op, named(op, args, kwargs))
        result = function(*args, **kwargs)
        if function in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            self._on_backward(args[0])
        return result


def function_of_node(node: Any) -> type | None:
    """Return the `autograd.Function` that made a node of the graph, if one did."""
    return getattr(node, "_forward_cls", None)


def backward_raises(op: Overload) -> bool:
    """Return whether the op still has the default backward of `custom_op`, which raises."""
    return op.name() in OPDEFS and OPDEFS[op.name()]._backward_fn is None


def only_warns(node: Any) -> bool:
    """Return whether autograd has attached this node to the result of an op that it cannot differentiate."""
    return bool(node.name() == "torch::autograd::WarnNotImplemented")


def has_backward(op: Overload) -> bool:
    """Return whether the op has a working autograd kernel. Without any, autograd only attaches a node that warns."""
    keys = ("Autograd", "AutogradCPU", "AutogradCUDA", "AutogradXPU")
    is_registered = any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)
    return is_registered and not backward_raises(op)


def nodes_under(roots: list[torch.Tensor]) -> list[Any]:
    """Return every node of the autograd graph behind these tensors."""
    nodes = list(dict.fromkeys(root.grad_fn for root in roots))
    seen = set(nodes)
    for node in nodes:  # grows as it goes
        fresh = dict.fromkeys(parent for parent, _ in node.next_functions if parent and parent not in seen)
        seen.update(fresh)
        nodes += fresh
    return nodes


def leaves_of_graph(roots: list[torch.Tensor]) -> list[torch.Tensor]:
    return [node.variable for node in nodes_under(roots) if isinstance(node, torch._C._functions.AccumulateGrad)]
