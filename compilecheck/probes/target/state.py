"""Tracks what outlives a call: the target's parameters, buffers, attributes, closures, globals and object arguments."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...values.classes import LITERALS
from ...values.scopes import StateScopes, object_scopes
from ...values.snapshots import ABSENT, Change, Snapshot
from ...values.tensors import is_array
from ...values.walk import MOST_PARTS, Node, walk

Root = tuple[str, Any]


class State:
    """Puts the state back after each run, but keeps what a run has set up, such as a kernel that it has built."""

    def __init__(self, target: Root, arguments: Sequence[Root], is_users: Callable[[str], bool]) -> None:
        self._target, self._arguments, self._open = target, arguments, StateScopes(is_users)
        self._of_arguments: set[int] = set()
        self._prefixes = tuple(f"{label}{mark}" for label, _ in (target, *arguments, ("self", None)) for mark in ".[")
        self.start = self.now()
        """Each experiment begins from this. It also keeps tensors that were made lazily, and counters."""
        self.first = self.start
        """The example calls begin from this: the state as the caller left it, with what has been built since."""

    def now(self, earlier: Snapshot | None = None) -> Snapshot:
        return Snapshot(self._nodes(), earlier)

    def own_numbers(self, snapshot: Snapshot) -> dict[str, float]:
        """Return the Python numbers on the target and its arguments. Those in globals are mostly statistics."""
        return {label: number for label, number in snapshot.numbers.items() if label.startswith(self._prefixes)}

    def settle(self) -> None:
        """End a run that began at `start`."""
        changes = self.start.changes()
        if not changes:
            self.start.restore()
            return
        written = [self.start.tensors[label] for label in self.start.written()]
        kept = [change for of_arguments in (True, False) for change in self._to_keep(changes, written, of_arguments)]
        self.start.restore(but_for=kept)
        if kept:
            self.start = self.now(self.start)
        with_tensors = {change.saved for change in changes if _holds(change.after, _is_tensor)}
        if any(_holds(change.after, _is_built) or change.saved not in with_tensors for change in filter(_fills, kept)):
            self.first = self.start

    def _to_keep(self, changes: list[Change], written: list[torch.Tensor], of_arguments: bool) -> list[Change]:
        """Return the changes to keep. The parts of a cache depend on each other, so they are restored together."""
        own = [change for change in changes if (id(change.saved.scope.holder) in self._of_arguments) == of_arguments]
        is_written = any((id(tensor) in self._of_arguments) == of_arguments for tensor in written)
        if not is_written and not any(_holds((change.before, change.after), _is_tensor) for change in own):
            return own
        if of_arguments or not any(map(_fills, own)):
            return []
        return [change for change in own if not _is_number(change.before) and not _holds(change.before, _is_tensor)]

    def _nodes(self) -> Iterator[Node]:
        opened: set[int] = set()
        self._of_arguments.clear()
        for node in walk(self._arguments, self._open, MOST_PARTS, opened):
            self._of_arguments.update([id(node.value), *(id(scope.holder) for scope, _ in node.scopes)])
            yield node
        yield from walk([self._target], self._open, MOST_PARTS, opened)


def _fills(change: Change) -> bool:
    return change.before is ABSENT or change.before is None or change.before is False


def _holds(value: object, is_wanted: Callable[[Node], bool]) -> bool:
    return any(map(is_wanted, walk([("", value)], object_scopes, MOST_PARTS)))


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_tensor(node: Node) -> bool:
    return isinstance(node.value, torch.Tensor) or is_array(node.value)


def _is_built(node: Node) -> bool:
    """Return whether it is code or a native object, which may be slow or impossible to make twice."""
    return callable(node.value) or not (node.scopes or type(node.value) in LITERALS or _is_tensor(node))
