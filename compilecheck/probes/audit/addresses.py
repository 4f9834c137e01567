"""Finds an op that keeps a cache by the address of an argument."""

import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ..._torch import dispatch
from ...kernels import randomness
from ...kernels.call import CustomOpCall, KernelCall, labelled_outputs
from ...kernels.layouts import LARGEST_VARIED
from ...kernels.memory import ZEROS, Allocations, copy_into, holds_memory
from ...model.audit import CachedByAddress
from ...model.events import Event, Unchecked
from ...model.log import may_raise
from ...values.compare import first_difference
from ...values.copying import copied
from ...values.tensors import extent_of, has_arithmetic
from ..target.subject import Subject
from .schema import Describe

_ALIGNMENT = 512
_MARGIN = 8 * _ALIGNMENT


class Buffer:
    """Holds room for one tensor, and gives it several addresses there. They overlap, so use one at a time."""

    def __init__(self, like: torch.Tensor) -> None:
        self._like, self._size = like, max(extent_of(like), like.numel()) * like.itemsize
        self._storage = torch.zeros(self._size + 2 * _MARGIN, dtype=torch.uint8, device=like.device).untyped_storage()

    def tensor_at(self, place: int, values: torch.Tensor) -> torch.Tensor:
        """Return a tensor with a storage of its own. No place is the allocator's address, which may be in the cache."""
        start, like = _MARGIN + place * _ALIGNMENT, self._like
        tensor = like.new_empty(0).set_(self._storage[start : start + self._size], 0, like.shape, like.stride())
        return copy_into(tensor, values.detach())


def other_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return other values that a kernel is likely to accept. Indices and offsets keep their sign and their order."""
    if tensor.is_floating_point():
        return tensor * 0.5
    return ~tensor if tensor.dtype is torch.bool else torch.where(tensor > 0, tensor - tensor // 2, tensor)


def arguments_to_try(call: KernelCall) -> tuple[list[str], list[str]]:
    """Return the arguments that can be tried at once, and those that could crash the op or take much memory."""
    if not isinstance(call, CustomOpCall):
        return [], []
    written = dispatch.declared_writes(call.kernel)
    tensors = {name: value for name, value in call.arguments.items() if name not in written and holds_memory(value)}
    is_small = sum(tensor.nbytes for tensor in call.tensors.values()) <= LARGEST_VARIED
    floats = [name for name, tensor in tensors.items() if has_arithmetic(tensor)]
    integers = [name for name, tensor in tensors.items() if _has_integers(tensor)]
    return (floats, integers) if is_small else ([], floats + integers)


def caches(call: KernelCall, names: Iterable[str], describe: Describe, subject: Subject) -> Iterator[Event]:
    """Yield the events for the first argument that gives another result at a known address than at a new one."""
    for name in names:
        outlives_tensor = None
        with may_raise(f"{call.name} with other values in `{name}`"), randomness.preserved():
            outlives_tensor = _entry_outlives_tensor(call, name)
        if outlives_tensor is not None:
            yield CachedByAddress(describe(call), name, subject.has_computed(call.arguments[name]), outlives_tensor)
            yield Unchecked(f"the values of `{call.name}`", f"it keeps a cache by the address of `{name}`")
            return


def _has_integers(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _entry_outlives_tensor(call: KernelCall, name: str) -> bool | None:
    """Return whether the cache serves the next tensor at a freed one's address, or `None` if there is no cache."""
    op, original = call.kernel, call.arguments[name]
    written = {label: call.arguments[label] for label in dispatch.declared_writes(op)}
    # These keep their addresses throughout, so a cache for one of them has the same effect on each result.
    others = {
        label: Buffer(value).tensor_at(0, value) if holds_memory(value) else copied(value)
        for label, value in call.arguments.items()
        if label != name and label not in written
    }
    buffer, changed = Buffer(original), other_values(original)

    def results(tensor: torch.Tensor) -> Any:
        outputs = copied(written)
        returned = Allocations(ZEROS).inside(op, {**call.arguments, **others, **outputs, name: tensor})
        return {**labelled_outputs(returned), **outputs}

    def differs(tensor: torch.Tensor) -> bool:
        return first_difference(expected, results(tensor), call.tolerance.loosened()) is not None

    def work_at(place: int) -> int:
        tensor = buffer.tensor_at(place, original)
        return _calls_made(lambda: results(tensor))

    # Other integers may be invalid and crash the kernel, so it gets them only if a known address saves it work.
    if not original.is_floating_point() and min(work_at(5), work_at(6)) <= work_at(6):
        return None
    expected = copied(results(buffer.tensor_at(1, changed)))
    results(seen := buffer.tensor_at(2, original))
    copy_into(seen.data, changed)  # as when inductor reuses a buffer, the version stays the same
    if not differs(seen) or differs(buffer.tensor_at(3, changed)) or differs(buffer.tensor_at(4, changed)):
        return None
    storage = weakref.ref(seen.untyped_storage())
    del seen
    return storage() is None and differs(buffer.tensor_at(2, changed))


def _calls_made(run: Callable[[], object]) -> int:
    events, earlier = itertools.count(), sys.getprofile()
    sys.setprofile(lambda *_: next(events))
    try:
        run()
    finally:
        sys.setprofile(earlier)
    return next(events)
