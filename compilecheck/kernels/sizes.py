"""Works out which sizes must change together, as far as one valid call can tell."""

import enum
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..values.tensors import is_plain
from ..values.walk import leaves
from .memory import may_be_index

_WHOLE = 0
"""This stands in for an axis (which is negative) to mean a tensor's number of elements, or an integer's value."""


class SizeChange(enum.IntEnum):
    """Says how far a call with other sizes departs from the equalities of the example."""

    NONE = 0
    WITHIN = 1
    """Two sizes of one argument were equal."""
    BETWEEN = 2


def sizes_fixed_by_indices(tensors: Iterable[torch.Tensor]) -> set[int]:
    """Return the sizes tied to index values: lengths sum to a size, offsets end at one, a permutation fills one."""
    tensors = [tensor for tensor in tensors if is_plain(tensor) and tensor.numel()]
    sizes = {size for tensor in tensors for size in (*tensor.shape, tensor.numel())}
    fixed: set[int] = set()
    for tensor in filter(may_be_index, tensors):
        values, count = tensor.flatten(), tensor.numel()
        largest, total = int(values.max()), int(values.sum())
        if tensor.dim() > 1 and largest <= 1:  # a mask, as a tokenizer gives
            continue
        is_permutation = largest == count - 1 and total == count * largest // 2
        is_ascending = count > 1 and not int(values[0]) and bool((values.diff() >= 0).all())
        if total in sizes or is_permutation or is_ascending:
            fixed |= {total, largest, count - 1, count, count + 1, *tensor.shape}
    return fixed


class SizeEqualities:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._sizes = _sizes(arguments)
        tensors = (leaf for _, leaf in leaves(arguments, "") if isinstance(leaf, torch.Tensor))
        self._fixed = sizes_fixed_by_indices(tensors)

    def size_change(self, arguments: Mapping[str, Any]) -> SizeChange:
        before, now = self._sizes, _sizes(arguments)
        if before.keys() != now.keys():
            return SizeChange.BETWEEN
        if any(now[key] != size and size in self._fixed and key[1] != _WHOLE for key, size in before.items()):
            return SizeChange.BETWEEN
        size_change = SizeChange.NONE
        for first, second in itertools.combinations(before, 2):
            small, large = sorted((before[first], before[second]))
            is_one_argument = first[0] == second[0]
            # Such as a rotary table, half as wide as its input.
            is_multiple = first[1] == second[1] == -1 and small > 1 and large % small == 0
            is_tied = small > 1 and (small == large or is_multiple)
            is_broken = now[first] * before[second] != now[second] * before[first]
            if is_tied and is_broken and not (is_one_argument and _WHOLE in (first[1], second[1])):
                size_change = max(size_change, SizeChange.WITHIN if is_one_argument else SizeChange.BETWEEN)
        return size_change


def _sizes(arguments: Mapping[str, Any]) -> dict[tuple[str, int], int]:
    sizes: dict[tuple[str, int], int] = {}
    for label, value in itertools.islice(leaves(arguments, ""), 64):
        if isinstance(value, torch.Tensor) and is_plain(value):
            sizes |= {(label, axis - value.dim()): size for axis, size in enumerate(value.shape)}
            sizes[label, _WHOLE] = value.numel()
        elif type(value) is int:
            sizes[label, _WHOLE] = value
    return sizes
