"""Fills what `empty` returns with a known byte, and puts a guard band on each side of a tensor."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._torch import dispatch
from .._torch.dispatch import Interceptor, Overload
from .._torch.gpu import synchronize
from ..values.copying import copied
from ..values.tensors import bits, chunks, extent_of, is_plain
from ..values.walk import tensors_in

ZEROS, ONES = 0x00, 0xFF
"""Memory is filled with these bytes. `ONES` reads as NaN in a float and as -1 in an integer."""
_BAND = 64 * 1024
ALIGNMENT = 512
_TINY_BYTES = 15
_MOST_GUARDED = 64
_UNINITIALIZED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_INITIALIZED = (
    "zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "full", "full_like", "new_full", "clone",
    "_to_copy", "contiguous", "to",
)  # fmt: skip


class Communicates(BaseException):
    """An op was about to talk to other ranks. It is no `Exception`, so that the op cannot swallow it."""


@dataclass(frozen=True)
class Damage:
    before: int
    after: int
    """These count how many elements past each end the writes reached."""
    between: bool = False


class Guarded:
    """Holds views of one storage between two guard bands. Each view keeps its strides and alignment."""

    def __init__(self, originals: Sequence[torch.Tensor], byte: int, number: int = 0) -> None:
        """Give each of a call's tensors another `number`.

        Most kernels turn 0 into 0 and NaN into NaN, so a stray write would put back what it finds. In place of zeros,
        floats therefore get a tiny value around them, which goes by this number.
        """
        if byte == ZEROS and all(tensor.is_floating_point() or tensor.is_complex() for tensor in originals):
            byte = 1 + number % _TINY_BYTES
        self._start = min(_first_byte(tensor) for tensor in originals) // ALIGNMENT * ALIGNMENT
        self._used = (
            _BAND + min(_first_byte(tensor) for tensor in originals) - self._start,
            _BAND + max(_end_byte(tensor) for tensor in originals) - self._start,
        )
        # A kernel that ignores an expanded tensor's strides goes as far as if it were dense.
        reach = max(_first_byte(tensor) + tensor.numel() * tensor.itemsize for tensor in originals) - self._start
        size = max(self._used[1], _BAND + reach) + _BAND
        self._byte, self._whole = byte, torch.full((size,), byte, dtype=torch.uint8, device=originals[0].device)
        self._storage = self._whole.untyped_storage()[_BAND : self._used[1]]
        self.views = [self._view_like(tensor, self._storage) for tensor in originals]

    def _view_like(self, tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
        offset = (_first_byte(tensor) - self._start) // tensor.itemsize
        view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return view.set_(storage, offset, tensor.shape, tensor.stride())

    def damage(self) -> Damage | None:
        first, end = self._used
        before, after = self._reach(self._whole[:first], backwards=True), self._reach(self._whole[end:])
        between = not any(_end_byte(view) - _first_byte(view) == view.nbytes == end - first for view in self.views)
        between = between and self._gaps_are_touched()
        size = self.views[0].itemsize
        return Damage(-(-before // size), -(-after // size), between) if before or after or between else None

    def _reach(self, band: torch.Tensor, *, backwards: bool = False) -> int:
        """Return how many bytes into the band the furthest write lies."""
        if all(int(extreme) == self._byte for extreme in band.aminmax()):  # this is much faster than `!=` on bytes
            return 0
        changed = (band != self._byte).nonzero()
        return len(band) - int(changed[0]) if backwards else int(changed[-1]) + 1

    def _gaps_are_touched(self) -> bool:
        rest = self._whole[_BAND : self._used[1]].clone()
        for view in self.views:
            twin = torch.empty(0, dtype=view.dtype, device=view.device)
            fill(twin.set_(rest.untyped_storage(), view.storage_offset(), view.shape, view.stride()), self._byte)
        return not holds_only(rest[self._used[0] - _BAND :], self._byte)


class Allocations(Interceptor):
    """Fills what each `empty` returns with one byte. With `guard`, new tensors also get guard bands."""

    def __init__(self, byte: int, *, guard: bool = False, waits: bool = True) -> None:
        """Set `waits` to finish each fill at once, so that it cannot race with a kernel on another stream."""
        super().__init__()
        self._byte, self._guard, self._waits = byte, guard, waits
        self.guarded: list[Guarded] = []
        self.seen: set[int] = set()
        """These storages were allocated by torch's own ops."""
        self.written: set[int] = set()
        """These storages were passed to torch's own ops to be written in place."""

    def on_custom_op(self, op: Overload, arguments: dispatch.Arguments) -> Any:
        return self.inside(op, arguments)

    def on_torch_op(self, op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._guard and dispatch.is_collective(op):
            raise Communicates
        result, name = op(*args, **kwargs), op.overloadpacket.__name__
        if name in _UNINITIALIZED and not dispatch.declares_aliases(op) and _can_be_moved(result):
            result = self._prepared(result, is_blank=True)
        if self._guard:
            for argument in dispatch.declared_writes(op):
                self.written |= _storages(dispatch.named(op, args, kwargs)[argument])
            # `contiguous` and `to` may or may not copy, so only the storages tell what is new.
            given = _storages([args, kwargs])
            if name in _INITIALIZED and _can_be_moved(result) and dispatch.storage_of(result) not in given:
                result = self._prepared(result, is_blank=False)
            self.seen |= _storages(result) - given
        return result

    def _prepared(self, tensor: torch.Tensor, *, is_blank: bool) -> torch.Tensor:
        # Pinned memory would stop being so.
        if self._guard and len(self.guarded) < _MOST_GUARDED and not _is_pinned(tensor):
            self.guarded.append(block := Guarded([tensor], self._byte, -1 - len(self.guarded)))
            tensor = fill(block.views[0], self._byte) if is_blank else copy_into(block.views[0], tensor)
        elif is_blank:
            tensor.untyped_storage().fill_(self._byte)
        if self._waits and not tensor.is_cpu:
            synchronize()
        return tensor


def guarded_copies(tensors: Iterable[torch.Tensor], byte: int) -> dict[int, tuple[torch.Tensor, Guarded]]:
    """Return a guarded copy of each tensor, by its `id`. Tensors that share memory get copies that share memory."""
    groups: dict[int, dict[int, torch.Tensor]] = {}
    for tensor in filter(_can_be_moved, tensors):
        groups.setdefault(dispatch.storage_of(tensor), {})[id(tensor)] = tensor
    copies = {}
    for number, group in enumerate(groups.values()):
        originals = list(group.values())
        # A kernel that strays beside an index must find a valid one there.
        block = Guarded(originals, ZEROS if any(map(may_be_index, originals)) else byte, number)
        for original, view in zip(originals, block.views, strict=True):
            copies[id(original)] = copy_into(view, original), block
    return copies


def with_band_after(value: Any, byte: int) -> Any:
    """Return a copy whose storages go on past their ends with this byte. A copy of that copy keeps the bands."""
    twin = copied(value)
    tensors = filter(_can_be_moved, tensors_in(twin).values())
    for tensor in {dispatch.storage_of(tensor): tensor for tensor in tensors}.values():
        storage = tensor.untyped_storage()
        end = storage.nbytes()
        storage.resize_(end + _BAND)[end:].fill_(ZEROS if may_be_index(tensor) else byte)
    return twin


def may_be_index(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def copy_into(view: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    _unexpanded(bits(view), like=view).copy_(_unexpanded(bits(source), like=view))
    return view


def fill(view: torch.Tensor, byte: int) -> torch.Tensor:
    integers = _unexpanded(bits(view), like=view)
    integers.fill_(_as_integer(byte, integers))
    return view


def holding(tensor: torch.Tensor, byte: int) -> torch.Tensor:
    """Return a mask of the elements that consist of this byte alone."""
    matches = (integers := bits(tensor)) == _as_integer(byte, integers)
    return matches.all(-1) if matches.dim() > tensor.dim() else matches


def holds_only(tensor: torch.Tensor, byte: int) -> bool:
    return all(bool(holding(part, byte).all()) for _, (part,) in chunks(tensor))


def _as_integer(byte: int, like: torch.Tensor) -> int:
    return int.from_bytes(bytes([byte] * like.itemsize), "little", signed=True)


def _unexpanded(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    expanded = (axis for axis, stride in enumerate(like.stride()) if stride == 0 and like.shape[axis] > 1)
    return functools.reduce(lambda part, axis: part.narrow(axis, 0, 1), expanded, tensor)


def _storages(value: object) -> set[int]:
    return {dispatch.storage_of(tensor) for tensor in tensors_in(value).values() if is_plain(tensor)}


def holds_memory(value: object) -> bool:
    return isinstance(value, torch.Tensor) and is_plain(value) and value.numel() > 0


def _can_be_moved(value: Any) -> bool:
    """Return whether it can be copied between guard bands. A new view of its bytes would lose the conjugate bit."""
    return holds_memory(value) and not value.is_conj()


def _is_pinned(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cpu and torch.cuda.is_initialized() and tensor.is_pinned())


def _first_byte(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset() * tensor.itemsize)


def _end_byte(tensor: torch.Tensor) -> int:
    return int(_first_byte(tensor) + extent_of(tensor) * tensor.itemsize)
