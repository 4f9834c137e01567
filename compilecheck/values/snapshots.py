"""Remembers what objects hold, so that they can be put back."""

import contextlib
import copy
import operator
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .classes import LITERALS
from .scopes import Parts, Scope
from .tensors import is_array, is_plain, packed_as_uint8, same_bytes
from .walk import Node

ABSENT: Any = object()


@dataclass(frozen=True, eq=False)
class Saved:
    """Records what one scope held."""

    scope: Scope
    owner: str
    parts: Parts


class Change(NamedTuple):
    """Records that an item or attribute is bound to another value than it was."""

    saved: Saved
    key: Any
    before: Any
    after: Any


class Snapshot:
    """Holds each place's value, and a copy in host memory of each tensor and array."""

    def __init__(self, nodes: Iterable[Node], earlier: "Snapshot | None" = None) -> None:
        """Take a snapshot, sharing with an `earlier` one the copies of the tensors that have not changed since."""
        self._saved: list[Saved] = []
        self._tensors: dict[int, _Tensor] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        """These are the live tensors, each under its first label. An array is given as a tensor on the same memory."""
        self.copies: dict[str, torch.Tensor] = {}
        """These are the copies of what each tensor held, under all of its labels."""
        self.numbers: dict[str, float] = {}
        self.cut: list[str] = []
        self.new_bytes = 0
        """This counts the bytes that it does not share with the earlier snapshot."""
        for node in nodes:
            self._saved += [Saved(scope, node.label, parts) for scope, parts in node.scopes]
            if type(node.value) in (int, float):
                self.numbers[node.label] = node.value
            elif (tensor := _as_tensor(node.value)) is not None:
                self._add(node, tensor, earlier._tensors.get(id(node.value)) if earlier else None)
            if node.is_cut:
                self.cut.append(node.label)

    def _add(self, node: Node, tensor: torch.Tensor, earlier: "_Tensor | None") -> None:
        label = node.label
        while label in self.copies:  # two modules may each have a global of this name
            label += "'"
        if id(node.value) not in self._tensors:
            if earlier is None or earlier.is_written():
                earlier = _Tensor(
                    node.value, tensor, packed_as_uint8(tensor.detach()).to("cpu", copy=True), tensor.is_leaf
                )
                self.new_bytes += tensor.nbytes
            self._tensors[id(node.value)], self.tensors[label] = earlier, earlier.live
        self.copies[label] = self._tensors[id(node.value)].copy

    def written(self) -> list[str]:
        """Return the labels of the tensors that hold other values now."""
        pairs = zip(self.tensors, self._tensors.values(), strict=True)
        return [label for label, tensor in pairs if tensor.is_written()]

    def changes(self) -> list[Change]:
        return [change for saved in self._saved for change in _changes(saved, saved.scope.read())]

    def restore(self, but_for: Collection[Change] = ()) -> None:
        for tensor in self._tensors.values():
            tensor.restore()
        for saved in dict.fromkeys(change.saved for change in self.changes()):
            parts = saved.parts | {change.key: change.after for change in but_for if change.saved is saved}
            saved.scope.write({key: part for key, part in parts.items() if part is not ABSENT})

    def with_literals_of(self, other: "Snapshot") -> "Snapshot":
        """Return a snapshot that has the other's value wherever both have a number, a string or the like."""
        theirs = {(saved.owner, type(saved.scope), *saved.parts): saved.parts for saved in other._saved}
        twin = copy.copy(self)
        twin._saved = []
        for saved in self._saved:
            found = theirs.get((saved.owner, type(saved.scope), *saved.parts), {})
            literals = {key: part for key, part in found.items() if {type(part), type(saved.parts[key])} <= LITERALS}
            twin._saved.append(Saved(saved.scope, saved.owner, saved.parts | literals))
        return twin


@dataclass(frozen=True)
class _Tensor:
    holder: object
    """It is kept so that no other value gets its `id`."""
    live: torch.Tensor
    copy: torch.Tensor
    was_leaf: bool

    def is_written(self) -> bool:
        return not same_bytes(self.copy, packed_as_uint8(self.live))

    def restore(self) -> None:
        live = self.live
        if self.was_leaf and not live.is_leaf:  # a write has joined it to a graph whose backward has run
            with contextlib.suppress(RuntimeError):  # a view cannot be detached in place
                live.detach_()
        if not self.is_written():
            return
        if (live.shape, packed_as_uint8(live).dtype) != (self.copy.shape, self.copy.dtype):
            live.data = self.copy.to(live.device, copy=True)
        elif 0 not in live.stride():  # an expanded view cannot be written through
            with torch.inference_mode(live.is_inference()):
                packed_as_uint8(live.data).copy_(self.copy)


def _as_tensor(value: Any) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value if is_plain(value) else None
    is_shared = is_array(value) and value.flags.writeable and value.ndim and min(value.strides) >= 0
    return torch.from_numpy(value) if is_shared and not any(step % value.itemsize for step in value.strides) else None


def _changes(saved: Saved, now: Parts) -> Iterator[Change]:
    if now.keys() == saved.parts.keys() and all(map(operator.is_, now.values(), saved.parts.values())):
        return
    for key in saved.parts | now:
        before, after = saved.parts.get(key, ABSENT), now.get(key, ABSENT)
        is_value = type(before) is type(after) and (type(before) in LITERALS or type(before) is frozenset)
        if before is not after and not (is_value and before == after):
            yield Change(saved, key, before, after)
