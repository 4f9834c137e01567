"""Copies nested containers, and the tensors in them."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch

from .scopes import Fields, container_scopes
from .tensors import is_array, is_plain, packed_as_uint8
from .walk import holds_tensors

Convert = Callable[[torch.Tensor], torch.Tensor]


def map_tensors(convert: Convert, value: Any, known: dict[int, Any] | None = None) -> Any:
    """Return a copy of the containers with each tensor converted. What occurs twice stays one.

    `known` has, by their `id`, the parts whose replacements are already settled.
    """
    known = {} if known is None else known
    if id(value) in known:
        return known[id(value)]
    if isinstance(value, torch.Tensor):
        return known.setdefault(id(value), convert(value))
    if not is_copied(value):
        return value
    if isinstance(value, tuple):
        parts = [map_tensors(convert, part, known) for part in value]
        is_same = all(new is old for new, old in zip(parts, value, strict=True))
        return value if is_same else getattr(value, "_make", type(value))(parts)
    twin = known[id(value)] = copy.copy(value)
    (scope,) = container_scopes(twin)
    scope.write({key: map_tensors(convert, part, known) for key, part in scope.read().items()})
    return twin


def is_copied(value: object) -> bool:
    """Return whether `map_tensors` opens it. A dataclass without tensors is a setting, which may count by identity."""
    scopes = container_scopes(value)
    return bool(scopes) and (not isinstance(scopes[0], Fields) or holds_tensors(value))


def copied(value: Any) -> Any:
    """Return a copy whose tensors have the same values, strides, sharing of memory and need for gradients."""
    storages: dict[int, Any] = {}
    return map_tensors(lambda tensor: like(tensor, copy.deepcopy(tensor.detach(), storages)), value)


def like(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return a tensor of these values, with the original's need for gradients and its attributes."""
    if isinstance(original, torch.nn.Parameter):
        twin = torch.nn.Parameter(values, original.requires_grad)
    else:
        twin = values.detach().requires_grad_(original.requires_grad)
    if not original.is_leaf:  # only a tensor that is no leaf may be written in place while it needs gradients
        with torch.enable_grad():
            twin = as_result(twin) if is_plain(twin) else twin.clone()
    # Marks such as `mark_dynamic`'s are attributes of the tensor.
    vars(twin).update({name: mark for name, mark in vars(original).items() if name not in vars(twin)})
    return twin


class _Result(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.data

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def as_result(leaf: torch.Tensor) -> torch.Tensor:
    """Return a tensor with the leaf's memory and layout that is no leaf, and so may be written in place."""
    return _Result.apply(leaf)


def kept(value: Any) -> Any:
    """Return a copy of a leaf that later calls cannot change. They may reuse an output's memory."""
    if isinstance(value, torch.Tensor):
        return packed_as_uint8(value.detach()).clone()
    if is_array(value):
        return torch.from_numpy(sys.modules["numpy"].array(value))
    return copy.copy(value) if isinstance(value, set | bytearray) else value
