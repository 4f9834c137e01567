"""Finds an op that keeps a cache by the address of an argument."""

import itertools
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ...kernels import randomness
from ...kernels.call import CustomOpCall, KernelCall, labelled_outputs
from ...kernels.intercept import OpInterceptor
from ...kernels.layouts import LARGEST_VARIED
from ...kernels.memory import ALIGNMENT, ZEROS, Allocations, copy_into, holds_memory
from ...model.audit import CachedByAddress, Origin
from ...model.events import Event, Unchecked
from ...model.kernels import Label
from ...model.log import may_raise
from ...values.compare import first_difference
from ...values.copying import copied, map_tensors
from ...values.tensors import extent_of, has_arithmetic
from ..target.exercise import exercise
from ..target.subject import Subject
from .schema import Describe

_PLACES = 32
_INTEGER_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Buffer:
    """Holds room for one tensor, and gives it several addresses there. They overlap, so use one at a time."""

    def __init__(self, like: torch.Tensor) -> None:
        self._like, self._size = like, max(extent_of(like), like.numel()) * like.itemsize
        room = self._size + 2 * _PLACES * ALIGNMENT
        self._storage = torch.zeros(room, dtype=torch.uint8, device=like.device).untyped_storage()

    def tensor_at(self, place: int, values: torch.Tensor) -> torch.Tensor:
        """Return a tensor with a storage of its own. No place is the allocator's address, which may be in the cache."""
        start, like = (_PLACES // 2 + place) * ALIGNMENT, self._like
        tensor = like.new_empty(0).set_(self._storage[start : start + self._size], 0, like.shape, like.stride())
        return copy_into(tensor, values.detach())


def other_values(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield other values, those first that a kernel is the most likely to accept."""
    tensor = tensor.detach()
    if tensor.is_floating_point():
        yield tensor.roll(1).mul_(0.5)
    elif tensor.dtype is torch.bool:
        yield from (tensor.roll(1), ~tensor)
    else:
        halved = torch.where(tensor > 0, tensor - tensor // 2, tensor)
        # The first keeps the order and the end of offsets, and the second the sum of lengths.
        yield from (torch.where(tensor < tensor.max(), halved, tensor), tensor.roll(1), halved)


def arguments_to_try(call: KernelCall) -> tuple[list[Label], list[Label]]:
    """Return the tensors that can be tried at once, and those that could crash the op or take much memory."""
    if not isinstance(call, CustomOpCall):
        return [], []
    tensors = {label: value for label, value in call.tensors.items() if label not in call.declared and value.numel()}
    is_small = sum(tensor.nbytes for tensor in call.tensors.values()) <= LARGEST_VARIED
    floats = [label for label, tensor in tensors.items() if has_arithmetic(tensor)]
    integers = [label for label, tensor in tensors.items() if tensor.dtype in _INTEGER_DTYPES]
    return (floats, integers) if is_small else ([], floats + integers)


def caches(call: KernelCall, labels: Iterable[Label], describe: Describe, subject: Subject) -> Iterator[Event]:
    """Yield the events for the first tensor that gives another result at a known address than at a new one."""
    # The tensors of a list are treated alike, so a long one is tried at its ends.
    for _, alike in itertools.groupby(labels, lambda label: label.parameter):
        first, *others = alike
        for label in (first, *others[-1:]):
            events: list[Event] = []
            with may_raise(f"{call.name} with {label} at another address"), randomness.preserved():
                events = list(_Experiment(call, label).events(describe, subject))
            yield from events
            if any(isinstance(event, CachedByAddress) for event in events):
                return


def in_other_calls(cache: CachedByAddress, describe: Describe, subject: Subject) -> Iterator[CachedByAddress]:
    """Yield the cache again for each origin that the argument has in the op's other calls."""
    found: dict[Origin, CachedByAddress] = {}

    def on_call(call: KernelCall) -> None:
        if call.name == cache.call.op.name and holds_memory(tensor := call.tensors.get(cache.argument)):
            origin = subject.origin_of(tensor)
            if origin is not cache.origin and origin not in found:
                found[origin] = CachedByAddress(describe(call), cache.argument, origin, cache.outlives_tensor)

    exercise(subject, subject.calls[0], OpInterceptor(on_call))
    yield from found.values()


class _Experiment:
    """Calls the op with one of its tensors at chosen addresses."""

    def __init__(self, call: KernelCall, label: Label) -> None:
        self._call, self._label, self._original = call, label, call.tensors[label]
        self._buffer, self._new_places = Buffer(self._original), itertools.count(1)
        # The others keep their addresses throughout, so a cache for one of them has the same effect on each result.
        self._others = {
            id(tensor): Buffer(tensor).tensor_at(0, tensor)
            for other, tensor in call.tensors.items()
            if tensor is not self._original and other not in call.declared and holds_memory(tensor)
        }

    def events(self, describe: Describe, subject: Subject) -> Iterator[Event]:
        name, reason = self._call.name, f"it keeps a cache by the address of {self._label}"
        # Other integers may be invalid and crash the kernel, so it gets them only if it is seen to have a cache.
        is_float = self._original.is_floating_point()
        if not (is_float or self._saves_work()):
            return
        for changed in other_values(self._original):
            outlives_tensor = None
            with may_raise(f"{name} with other values in {self._label}"):
                outlives_tensor = self._entry_outlives_tensor(changed)
            if outlives_tensor is not None:
                origin = subject.origin_of(self._original)
                yield CachedByAddress(describe(self._call), self._label, origin, outlives_tensor)
                yield Unchecked(f"the values of `{name}`", reason)
                return
        if not is_float:
            yield Unchecked(f"whether `{name}` can give a stale result", reason)

    def _results(self, tensor: torch.Tensor) -> Any:
        call, known = self._call, {**self._others, id(self._original): tensor}
        arguments = call.varied(map_tensors(copied, dict(call.arguments), known), call.variation)
        returned = call.launch(Allocations(ZEROS), arguments.arguments)
        return labelled_outputs(returned) | {label: arguments.tensors[label] for label in call.declared}

    def _at_a_new_place(self, values: torch.Tensor) -> torch.Tensor:
        return self._buffer.tensor_at(next(self._new_places), values)

    def _saves_work(self) -> bool:
        """Return whether the op makes fewer Python and torch calls when it meets an address again."""
        at_first = self._calls_made(self._at_a_new_place(self._original))
        tensor = self._at_a_new_place(self._original)
        return min(at_first, self._calls_made(tensor)) > self._calls_made(tensor)

    def _calls_made(self, tensor: torch.Tensor) -> int:
        events, earlier = itertools.count(), sys.getprofile()
        sys.setprofile(lambda *_: next(events))
        try:
            self._results(tensor)
        finally:
            sys.setprofile(earlier)
        return next(events)

    def _entry_outlives_tensor(self, changed: torch.Tensor) -> bool | None:
        """Return whether the cache serves the next tensor at a freed one's address, or `None` if none shows."""

        def differs(tensor: torch.Tensor) -> bool:
            return first_difference(expected, self._results(tensor), self._call.tolerance.loosened()) is not None

        expected = copied(self._results(self._at_a_new_place(changed)))
        self._results(seen := self._buffer.tensor_at(place := next(self._new_places), self._original))
        copy_into(seen.data, changed)  # as when inductor reuses a buffer, the version stays the same
        if not differs(seen) or any(differs(self._at_a_new_place(changed)) for _ in range(2)):
            return None
        storage = weakref.ref(seen.untyped_storage())
        del seen
        return storage() is None and differs(self._buffer.tensor_at(place, changed))
