"""A backward pass that leaves no trace on the tensors it reaches."""

import torch

from . import randomness
from .tensors import is_plain, kept, leaves


def backward(output: object) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
    """Each leaf's gradient for a fixed random gradient of the output. No `.grad` is changed."""
    roots = [value for _, value in leaves(output, "") if isinstance(value, torch.Tensor) and value.grad_fn]
    if not roots:
        return []
    generator = torch.Generator().manual_seed(randomness.SEED)
    incoming = [
        torch.randn(root.shape, generator=generator, device="cpu").to(root.device, root.dtype)
        if is_plain(root)
        else torch.ones_like(root)
        for root in roots
    ]
    sources = _leaves_of_graph(roots)
    earlier = [leaf.grad for leaf in sources]
    try:
        for leaf in sources:
            leaf.grad = None
        # `autograd.grad` would be simpler, but reentrant checkpoints refuse it.
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.backward(roots, incoming)
        return [(leaf, kept(leaf.grad)) for leaf in sources]
    finally:
        for leaf, gradient in zip(sources, earlier, strict=True):
            leaf.grad = gradient


def _leaves_of_graph(roots: list[torch.Tensor]) -> list[torch.Tensor]:
    nodes = list(dict.fromkeys(root.grad_fn for root in roots))
    seen = set(nodes)
    for node in nodes:  # grows as it goes
        fresh = dict.fromkeys(parent for parent, _ in node.next_functions if parent and parent not in seen)
        seen.update(fresh)
        nodes += fresh
    return [node.variable for node in nodes if hasattr(node, "variable")]


def leaf_under(tensor: torch.Tensor) -> torch.Tensor:
    return next(iter(_leaves_of_graph([tensor])), tensor) if tensor.grad_fn else tensor
