"""Recognises the graph breaks in torch's own parts of a training step, which no custom op can remove."""

from ...model.breaks import Role
from . import other_break
from .kind import BreakKind
from .site import Site

_AROUND_THE_LOSS = ("torch.autograd.backward.", "torch._tensor.Tensor.backward.", "torch.amp.grad_scaler.")
_WRAPPERS = ("torch.nn.parallel.", "torch.distributed.fsdp.", "torch.distributed.algorithms.")
_COMPILE_THE_LOSS = "Compile the function that computes the loss, and keep `backward()` and the optimizer outside it."


def _calls(site: Site, *prefixes: str) -> bool:
    return site.is_direct and any(f"{name}.".startswith(prefixes) for name in site.names_called)


def _runs_backward(site: Site) -> bool:
    callee = site.callee
    is_method = callee is not None and callee.role is Role.TENSOR and callee.method == "backward"
    return (site.is_direct and is_method) or _calls(site, *_AROUND_THE_LOSS)


def _gradient_remedy(site: Site) -> str:
    if site.found.skips_autograd:
        return "Set `torch._dynamo.config.trace_autograd_ops = True` before you compile."
    return "Compute this gradient with `torch.func.grad`, or leave the function that takes it uncompiled."


BACKWARD = BreakKind(
    other_break.RULE,
    describe=lambda site: "belongs to the backward pass of a training step, where Dynamo ends the graph",
    remedy=lambda site: f"{_COMPILE_THE_LOSS} The backward of compiled code is compiled too.",
    matches=_runs_backward,
    can_be_hoisted=False,
)
OPTIMIZER = BreakKind(
    other_break.RULE,
    describe=lambda site: "runs an optimizer, around which torch breaks the graph on purpose",
    remedy=lambda site: f"{_COMPILE_THE_LOSS} `step` can be compiled by itself, without `fullgraph=True`.",
    matches=lambda site: _calls(site, "torch.optim."),
    can_be_hoisted=False,
)
INNER_GRADIENT = BreakKind(
    other_break.RULE,
    describe=lambda site: "takes a gradient inside the forward pass, which Dynamo does not trace here",
    remedy=_gradient_remedy,
    matches=lambda site: _calls(site, "torch.autograd.grad."),
    can_be_hoisted=False,
)
PARALLEL_WRAPPER = BreakKind(
    other_break.RULE,
    describe=lambda site: "runs torch's wrapper for distributed training, which Dynamo cannot put in one graph",
    remedy=lambda site: "Compile the module inside the wrapper, or compile the wrapper without `fullgraph=True`.",
    matches=lambda site: _calls(site, *_WRAPPERS),
    can_be_hoisted=False,
)
KINDS = (BACKWARD, OPTIMIZER, INNER_GRADIENT, PARALLEL_WRAPPER)
