"""Runs a backward pass that leaves the tensors it reaches unchanged."""

from collections.abc import Callable

import torch

from ..._torch.autograd import leaves_of_graph
from ...kernels import randomness
from ...values.copying import kept
from ...values.scopes import object_scopes
from ...values.tensors import is_plain
from ...values.walk import tensors_in
from . import autocast


def roots_of(output: object) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(output, open_=object_scopes).values() if tensor.grad_fn]


def incoming_gradients(roots: list[torch.Tensor]) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(randomness.GRADIENT_SEED)
    return [
        torch.randn(root.shape, generator=generator, device="cpu").to(root.device, root.dtype)
        if is_plain(root)
        else torch.ones_like(root)
        for root in roots
    ]


def backward(
    output: object, lay_out: Callable[[torch.Tensor], torch.Tensor] = lambda gradient: gradient
) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
    """Return each leaf's gradient for a fixed random gradient of the output. No `.grad` is changed."""
    roots = roots_of(output)
    if not roots:
        return []
    incoming = list(map(lay_out, incoming_gradients(roots)))
    sources = leaves_of_graph(roots)
    earlier = [leaf.grad for leaf in sources]
    try:
        for leaf in sources:
            leaf.grad = None
        # `autograd.grad` would be simpler, but reentrant checkpoints refuse it.
        with torch.autograd.set_multithreading_enabled(False), autocast.turned_off():
            torch.autograd.backward(roots, incoming)
        return [(leaf, kept(leaf.grad)) for leaf in sources]
    finally:
        for leaf, gradient in zip(sources, earlier, strict=True):
            leaf.grad = gradient


def leaf_under(tensor: torch.Tensor) -> torch.Tensor:
    return next(iter(leaves_of_graph([tensor])), tensor) if tensor.grad_fn else tensor
