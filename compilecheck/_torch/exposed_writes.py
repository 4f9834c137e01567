"""Finds the ops of a graph whose writes torch may put in the wrong place, and protects them for an experiment."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .custom_ops import is_foreign, name_of
from .dispatch import Overload, declared_writes, named
from .wrapping import written_views

_FILLS = ("empty", "zeros", "ones", "full")
_ALLOCATORS = (
    *(getattr(torch, name) for fill in _FILLS for name in (fill, f"{fill}_like")),
    *(f"new_{fill}" for fill in _FILLS),  # a method's node has its name as the target
    torch.empty_strided,
    "new_empty_strided",
)


def exposed_ops(node: Any, root: torch.fx.Graph) -> Iterator[Overload]:
    """Yield the node's op if it is unprotected, and writes a tensor that is neither an input nor newly allocated."""
    if not ((name := name_of(node.target)) and is_foreign(name)):
        return
    is_packet = isinstance(node.target, torch._ops.OpOverloadPacket)
    overloads = [getattr(node.target, name) for name in node.target.overloads()] if is_packet else [node.target]
    for op in (getattr(overload, "_opoverload", overload) for overload in overloads):
        arguments, written = named(op, node.args, node.kwargs), list[Any]()
        torch.fx.node.map_arg([arguments[name] for name in declared_writes(op)], written.append)
        if not written_views.is_protected(op) and not all(_starts_its_storage(tensor, root) for tensor in written):
            yield op


def _starts_its_storage(node: Any, root: torch.fx.Graph) -> bool:
    # The input of a subgraph, as of an `autograd.Function`, may be a view that the root graph has made.
    return node.graph is root if node.op == "placeholder" else node.target in _ALLOCATORS


@contextlib.contextmanager
def protected(ops: Iterable[Overload]) -> Iterator[None]:
    """Treat the writes of these ops as those of a `compilecheck.custom_op`."""
    with contextlib.ExitStack() as stack:
        for op in ops:
            stack.callback(written_views.protect(op).destroy)
        yield
