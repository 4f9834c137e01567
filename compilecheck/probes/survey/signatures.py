"""Chooses which calls of a function are worth recording."""

import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...model.recorded import MOST_CALLS, Novelty

_MOST_TRIES, _MOST_WITHOUT_KERNEL = 4 * MOST_CALLS, 4
_MOST_ITEMS = 8
_LARGEST_SIZE = 6
_FLAGS = (bool, str, type(None), torch.dtype)


class Signature(NamedTuple):
    kind: tuple[Any, ...]
    """It has the modes, the flags, and each tensor's dtype, rank and layout."""
    numbers: tuple[float, ...]
    elements: int

    @property
    def size(self) -> int:
        """It goes up by one whenever the tensors get eight times as large, since a library may then switch kernels."""
        return min(self.elements.bit_length() // 3, _LARGEST_SIZE)

    def feature(self, novelty: Novelty) -> object:
        details = {Novelty.KIND: self.size > 0, Novelty.NUMBERS: self.numbers, Novelty.SIZE: self.size}
        return self.kind, details[novelty]


def signature_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Signature:
    """Return the signature. It reads little of each argument, since that is done for every call."""
    kinds: list[Any] = [torch.is_grad_enabled(), torch.is_autocast_enabled(), torch.is_autocast_enabled("cpu"), *kwargs]
    numbers, elements = list[float](), 0
    values = [*args, *kwargs.values()]
    for position, value in enumerate(values):  # it grows as it goes
        kind = type(value)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            is_contiguous = value.layout is torch.strided and value.is_contiguous()
            kinds.append((value.dtype, value.ndim, value.requires_grad, value.is_cpu, is_contiguous))
            elements += value.numel()
        elif kind in _FLAGS:
            kinds.append(value)
        else:
            kinds.append(kind)
            if kind is int or kind is float:
                numbers.append(value)
            elif (kind is list or kind is tuple) and position < len(args) + len(kwargs):
                values += value[:_MOST_ITEMS]
            elif issubclass(kind, torch.nn.Module):
                kinds.append(tuple([part for part in vars(value).values() if type(part) in _FLAGS]))
    return tuple.__new__(Signature, (tuple(kinds), tuple(numbers), elements))


def digest(value: object) -> str:
    """Return a short name that is the same in every process."""
    return f"{zlib.crc32(repr(value).encode(errors='replace')):08x}"


@dataclass
class _Tried:
    numbers: set[tuple[float, ...]] = field(default_factory=set)
    sizes: set[int] = field(default_factory=set)


class Quota:
    """Admits a few distinct calls of one function. Each way in which a call can be new has places of its own."""

    def __init__(self) -> None:
        self._tried: dict[tuple[Any, ...], _Tried] = {}
        self._wants_kinds = self._wants_numbers = self._wants_sizes = True
        self._tries = self._without_kernel = 0
        self.has_kept = False
        self.is_open = True

    def novelty(self, signature: Signature) -> Novelty | None:
        """Return why the call should be tried, if it should."""
        if (tried := self._tried.get(signature.kind)) is None:
            return Novelty.KIND if self._wants_kinds else None
        if (size := signature.size) not in tried.sizes:
            if self._wants_kinds and size and not any(tried.sizes):  # hardly any fault shows on so few elements
                return Novelty.KIND
            if self._wants_sizes:
                return Novelty.SIZE
        return Novelty.NUMBERS if self._wants_numbers and signature.numbers not in tried.numbers else None

    def close(self, novelty: Novelty) -> None:
        """Note that all the places for such calls are taken."""
        self._wants_kinds &= novelty is not Novelty.KIND
        self._wants_numbers &= novelty is not Novelty.NUMBERS
        self._wants_sizes &= novelty is not Novelty.SIZE

    def count(self, signature: Signature | None, *, has_kept: bool = False, has_no_kernel: bool = False) -> None:
        """Note an attempt. Without a signature, an equal call may be tried again."""
        if signature:
            tried = self._tried.setdefault(signature.kind, _Tried())
            tried.numbers.add(signature.numbers)
            tried.sizes.add(signature.size)
        self.has_kept |= has_kept
        self._tries += 1
        self._without_kernel += has_no_kernel
        is_futile = not self.has_kept and self._without_kernel >= _MOST_WITHOUT_KERNEL
        has_room = self._wants_kinds or self._wants_numbers or self._wants_sizes
        self.is_open = has_room and self._tries < _MOST_TRIES and not is_futile
