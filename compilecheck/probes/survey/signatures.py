"""Chooses which calls of a function are worth recording."""

import zlib
from typing import Any

import torch

from ...model.recorded import MOST_CALLS

Signature = tuple[tuple[Any, ...], tuple[Any, ...]]
"""Holds the kind of a call, such as its dtypes and flags, and then its sizes and numbers."""

_MOST_TRIES, _MOST_WITHOUT_KERNEL = 4 * MOST_CALLS, MOST_CALLS
_MOST_ITEMS = 8
_FLAGS = (bool, str, type(None), torch.dtype)


def signature_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Signature:
    """Return the signature. It reads little of each argument, since that is done for every call."""
    kinds: list[Any] = [torch.is_grad_enabled(), torch.is_autocast_enabled(), torch.is_autocast_enabled("cpu"), *kwargs]
    sizes: list[Any] = []
    values = [*args, *kwargs.values()]
    for position, value in enumerate(values):  # it grows as it goes
        kind = type(value)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            is_dense = value.layout is torch.strided and not value.is_nested
            shape = value.shape if is_dense else ()
            kinds.append(
                (value.dtype, len(shape), value.requires_grad, value.is_cpu, is_dense and value.is_contiguous())
            )
            sizes.append(shape)
        elif kind in _FLAGS:
            kinds.append(value)
        else:
            kinds.append(kind)
            if kind is int or kind is float:
                sizes.append(value)
            elif (kind is list or kind is tuple) and position < len(args) + len(kwargs):
                values += value[:_MOST_ITEMS]
            elif issubclass(kind, torch.nn.Module):
                kinds.append(tuple([part for part in vars(value).values() if type(part) in _FLAGS]))
    return tuple(kinds), tuple(sizes)


def digest(value: object) -> str:
    """Return a short name that is the same in every process."""
    return f"{zlib.crc32(repr(value).encode(errors='replace')):08x}"


class Quota:
    """Admits a few distinct calls of one function. Half of the places are kept for calls of a new kind."""

    def __init__(self) -> None:
        self._tried: dict[tuple[Any, ...], set[tuple[Any, ...]]] = {}
        self._tries = self._without_kernel = 0
        self.kept = 0
        self.is_open = True

    def admits(self, signature: Signature) -> bool:
        kind, sizes = signature
        alike = self._tried.get(kind)
        return alike is None or (sizes not in alike and self.kept < MOST_CALLS // 2)

    def count(self, signature: Signature | None, *, kept: int | None = None, has_no_kernel: bool = False) -> None:
        """Note an attempt. Without a signature, an equal call may be tried again."""
        if signature:
            self._tried.setdefault(signature[0], set()).add(signature[1])
        self.kept = self.kept if kept is None else kept
        self._tries += 1
        self._without_kernel += has_no_kernel
        is_futile = not self.kept and self._without_kernel >= _MOST_WITHOUT_KERNEL
        self.is_open = self.kept < MOST_CALLS and self._tries < _MOST_TRIES and not is_futile
