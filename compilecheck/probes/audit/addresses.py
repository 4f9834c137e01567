"""Finds an op that keeps a cache by the address of an argument."""

import weakref
from typing import Any, NamedTuple

import torch

from ..._torch import dispatch
from ...kernels import randomness
from ...kernels.call import KernelCall, labelled_outputs
from ...kernels.layouts import LARGEST_VARIED
from ...kernels.memory import copy_into
from ...model.log import may_raise
from ...values.compare import first_difference
from ...values.copying import copied
from ...values.tensors import has_arithmetic

_MARGIN = 1536
"""A copy lies this many bytes inside its buffer, since the allocator's own addresses may be in the cache already."""


class Cache(NamedTuple):
    argument: str
    outlives_tensor: bool
    """Its entry stays when the tensor is freed, and serves the next tensor at that address."""


def cache_by_address(call: KernelCall) -> Cache | None:
    """Return an argument for which the op gives another result at an address that it has seen than at a new one."""
    if sum(tensor.untyped_storage().nbytes() for tensor in call.tensors.values()) > LARGEST_VARIED:
        return None
    # These stay alive throughout, so that no later copy gets an address that they have left in the cache.
    others = {name: _at_a_new_address(value) for name, value in call.arguments.items()}
    for name, tensor in call.arguments.items():
        is_tried = isinstance(tensor, torch.Tensor) and has_arithmetic(tensor) and tensor.numel()
        if is_tried and name not in dispatch.declared_writes(call.kernel):
            with may_raise(f"{call.name} with other values in `{name}`"), randomness.preserved():
                if found := _cache_for(call, name, others):
                    return found
    return None


def _cache_for(call: KernelCall, name: str, others: dict[str, Any]) -> Cache | None:
    op, arguments = call.kernel, call.arguments

    def results(tensor: torch.Tensor) -> Any:
        written = copied({label: arguments[label] for label in dispatch.declared_writes(op)})
        return copied({**labelled_outputs(dispatch.call(op, {**others, **written, name: tensor})), **written})

    def differs(tensor: torch.Tensor) -> bool:
        return first_difference(expected, results(tensor), call.tolerance.loosened()) is not None

    seen, first, second, third = (_at_a_new_address(arguments[name]) for _ in range(4))
    results(seen)
    for tensor in (seen, first, second, third):  # as when inductor reuses a buffer, the version stays the same
        copy_into(tensor.data, arguments[name] * 0.5)
    expected = results(first)
    if not differs(seen) or differs(second) or differs(third):
        return None
    serves_another, storage = differs(seen.data), weakref.ref(seen.untyped_storage())
    del seen
    return Cache(name, serves_another and storage() is None)


def _at_a_new_address(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return copied(value)
    margin = _MARGIN // value.itemsize
    extent = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    buffer = value.new_zeros(max(extent, value.numel()) + 2 * margin)
    return copy_into(buffer.as_strided(value.shape, value.stride(), margin), value)
