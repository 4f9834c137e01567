"""Visits the parts of nested values, each with the expression that reaches it."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from .scopes import Parts, Scope, container_scopes

Open = Callable[[Any], list[Scope]]

MOST_PARTS = 200_000


class Node(NamedTuple):
    label: str
    value: Any
    scopes: list[tuple[Scope, Parts]]
    """It is empty for a value that is not opened."""
    is_cut: bool = False
    """The value has more parts than the limit leaves room for, so it is not opened."""


def walk(
    roots: Iterable[tuple[str, Any]],
    open_: Open = container_scopes,
    most_parts: float = math.inf,
    opened: set[int] | None = None,
) -> Iterator[Node]:
    """Go breadth first. A tensor is visited wherever it occurs, and any other value that is opened only once.

    `opened` has the `id` of each value that this walk, or an earlier one, has opened.
    """
    pending, opened = list(roots), set() if opened is None else opened
    for label, value in pending:  # it grows as it goes, and keeps each value alive so that no `id` is used again
        if id(value) in opened:
            if isinstance(value, torch.Tensor):
                yield Node(label, value, [])
            continue
        scopes = open_(value)
        if scopes and not isinstance(value, tuple):  # Python shares equal tuples as it likes
            opened.add(id(value))
        if scopes and len(pending) + sum(scope.size() for scope in scopes) > most_parts:
            yield Node(label, value, [], is_cut=True)
            continue
        node = Node(label, value, [(scope, scope.read()) for scope in scopes])
        for scope, parts in node.scopes:
            pending += [(scope.label(label, key), part) for key, part in parts.items()]
        yield node


def leaves(value: object, label: str = "") -> Iterator[tuple[str, Any]]:
    """Yield what nested containers and dataclasses hold."""
    return ((node.label, node.value) for node in walk([(label, value)]) if not node.scopes)


def tensors_in(value: object, label: str = "", open_: Open = container_scopes) -> dict[str, torch.Tensor]:
    if isinstance(value, torch.Tensor) and open_ is container_scopes:  # as for the result of most operations
        return {label: value}
    nodes = walk([(label, value)], open_, MOST_PARTS)
    return {node.label: node.value for node in nodes if isinstance(node.value, torch.Tensor)}


def holds_tensors(value: object, most_parts: int = 1000) -> bool:
    """Look for a tensor among the first parts of nested containers."""
    return any(isinstance(node.value, torch.Tensor) for node in walk([("", value)], most_parts=most_parts))
