"""Defines the ops by which a graph calls adapted code. A string among their arguments says which code that is."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from ..own_code import never_a_frame

Tensors = list[torch.Tensor]
NAMESPACE = __name__.partition(".")[0].strip("_") + "_adapt"
"""A worker has its own copy of this package, beside any that the target imports."""
_PLAIN = {torch.Tensor, torch.nn.Parameter, type(None)}


class Kernel(Protocol):
    """What the ops need of adapted code."""

    def forward(self, tensors: Tensors, integers: list[int], memo: torch.Tensor | None) -> Tensors: ...
    def backward(self, saved: Tensors, gradients: Sequence[torch.Tensor | None], sizes: list[int]) -> Tensors: ...
    def fake_forward(self, tensors: Tensors, integers: list[int]) -> Tensors: ...
    def fake_backward(self, sizes: list[int]) -> Tensors: ...
    def set_up(self, ctx: Any, tensors: Tensors, outputs: Tensors) -> None: ...
    def gradients(self, ctx: Any, gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]: ...


class _Kernels(dict[str, Kernel]):
    def __missing__(self, key: str) -> Kernel:
        raise LookupError(f"compilecheck.adapt made `{key}` in another process, and it runs only there")


KERNELS = _Kernels()
CALLED: dict[str, None] = {}
"""Holds the key of each kernel that a graph has called. Dynamo may drop others when it starts a trace again."""
_library = torch.library.Library(NAMESPACE, "FRAGMENT")


def new_token() -> torch.Tensor:
    """Return a tensor that only carries Python state, as attributes of its storage."""
    return torch.empty(1, dtype=torch.uint8, device="cpu")


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any], *tags: str) -> Any:
    exact = "needs_exact_strides" if hasattr(torch.Tag, "needs_exact_strides") else "needs_fixed_stride_order"
    _library.define(name + schema, tags=[getattr(torch.Tag, tag) for tag in (exact, *tags) if hasattr(torch.Tag, tag)])
    _library.impl(name, never_a_frame(real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _skip_the_dispatcher(op: Any, real: Callable[..., Any]) -> None:
    """Let compiled code call the implementation directly. The dispatcher costs more than many a launch."""
    dispatch = op._op

    @never_a_frame
    def call(tensors: Tensors, *args: Any, **kwargs: Any) -> Any:
        is_observed = torch._C._len_torch_dispatch_stack() or torch.autograd._profiler_enabled()
        needs_autograd = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        is_plain = not kwargs and _PLAIN.issuperset(map(type, tensors))
        return (real if is_plain and not (is_observed or needs_autograd) else dispatch)(tensors, *args, **kwargs)

    op._op = call


def _forward(tensors: Tensors, integers: list[int], key: str, serial: int, memo: torch.Tensor | None) -> Tensors:
    CALLED[key] = None
    return KERNELS[key].forward(tensors, integers, memo)


def _backward(saved: Tensors, gradients: list[torch.Tensor | None], sizes: list[int], key: str) -> Tensors:
    return KERNELS[key].backward(saved, gradients, sizes)


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    # For a list of integers that is empty, torch expects a list of gradients.
    ctx.key, ctx.for_integers = inputs[2], None if inputs[1] else []
    KERNELS[ctx.key].set_up(ctx, inputs[0], output)


def _gradients(ctx: Any, gradients: list[torch.Tensor | None]) -> tuple[Any, ...]:
    return KERNELS[ctx.key].gradients(ctx, gradients), ctx.for_integers, None, None, None


def _define_pair(suffix: str, *tags: str) -> tuple[Any, Any]:
    forward = _define(
        f"forward{suffix}",
        "(Tensor[] tensors, SymInt[] integers, str key, int serial, Tensor? memo) -> Tensor[]",
        _forward,
        lambda tensors, integers, key, serial, memo: KERNELS[key].fake_forward(tensors, integers),
        *tags,
    )
    backward = _define(
        f"backward{suffix}",
        "(Tensor[] saved, Tensor?[] gradients, SymInt[] sizes, str key) -> Tensor[]",
        _backward,
        lambda saved, gradients, sizes, key: KERNELS[key].fake_backward(sizes),
        *tags,
    )
    torch.library.register_autograd(forward, _gradients, setup_context=_set_up, lib=_library)
    _skip_the_dispatcher(forward, _forward)
    _skip_the_dispatcher(backward, _backward)
    return forward, backward


_PAIRS = {True: _define_pair(""), False: _define_pair("_on_host", "cudagraph_unsafe")}
FORWARD, BACKWARD = ({suits: pair[at] for suits, pair in _PAIRS.items()} for at in range(2))
"""Each maps whether a CUDA graph may capture the call to the op."""
NEW_MEMO = _define(
    "new_memo",
    "(int serial) -> Tensor",
    lambda serial: new_token(),
    lambda serial: new_token(),
    "nondeterministic_seeded",
    "cudagraph_unsafe",
)
