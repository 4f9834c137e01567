"""Finds the ops of a graph whose writes torch may put in the wrong place, and protects them for an experiment."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .custom_ops import is_foreign, name_of
from .dispatch import Overload, declared_writes, named
from .wrapping import written_views

_ALLOCATES = re.compile("empty|zeros|ones|full")


def exposed_ops(node: Any) -> Iterator[Overload]:
    """Yield the node's op if it is unprotected, and writes a tensor that is neither an input nor newly allocated."""
    if not ((name := name_of(node.target)) and is_foreign(name)):
        return
    is_packet = isinstance(node.target, torch._ops.OpOverloadPacket)
    overloads = [getattr(node.target, name) for name in node.target.overloads()] if is_packet else [node.target]
    for op in (getattr(overload, "_opoverload", overload) for overload in overloads):
        arguments, written = named(op, node.args, node.kwargs), list[Any]()
        torch.fx.node.map_arg([arguments[name] for name in declared_writes(op)], written.append)
        if not written_views.is_protected(op) and not all(map(_starts_its_storage, written)):
            yield op


def _starts_its_storage(node: Any) -> bool:
    return node.op == "placeholder" or bool(_ALLOCATES.search(getattr(node.target, "__name__", str(node.target))))


@contextlib.contextmanager
def protected(ops: Iterable[Overload]) -> Iterator[None]:
    """Treat the writes of these ops as those of a `compilecheck.custom_op`."""
    with contextlib.ExitStack() as stack:
        for op in ops:
            stack.callback(written_views.protect(op).destroy)
        yield
