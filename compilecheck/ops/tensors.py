"""Implements the steps of a launch, for an argument that may be a tensor, `None` or a list of either."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any

import torch

_ALIGNMENT = 16


def each(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(each(function, item) for item in value)
    return None if value is None else function(value)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    elif value is not None:
        yield value


def in_layout(value: Any, layout: Any) -> Any:
    if isinstance(value, list | tuple):
        return [in_layout(item, layout) for item in value]
    return None if value is None else value.contiguous(memory_format=layout)


def copy_back(original: Any, written: Any) -> None:
    for target, source in zip(leaves(original), leaves(written), strict=True):
        if target is not source:
            target.copy_(source)


def in_strides_of(result: Any, *models: Any) -> Any:
    """Return the result, with each tensor copied into its model where only their strides differ."""
    results = [result] if len(models) == 1 else result
    matched = [
        model.copy_(tensor)
        if (tensor.shape, tensor.dtype) == (model.shape, model.dtype) and tensor.stride() != model.stride()
        else tensor
        for tensor, model in zip(results, models, strict=True)
    ]
    return matched[0] if len(models) == 1 else tuple(matched)


def scratch(value: Any) -> Any:
    """Return a copy with the same strides and alignment."""
    if isinstance(value, list | tuple):
        return [scratch(item) for item in value]
    if value is None:
        return None
    offset, span = value.data_ptr() % _ALIGNMENT // value.element_size(), _span(value)
    memory = value.new_empty(offset + span)
    memory[offset:] = value.as_strided((span,), (1,))
    return memory.as_strided(value.shape, value.stride(), offset)


def layout_of(tensor: Any) -> Hashable:
    """Return all that a compiler may specialize a kernel on, apart from the dtype and device."""
    return tensor.shape, tensor.stride(), tensor.data_ptr() % _ALIGNMENT


def require_apart(op: str, written: Collection[str], arguments: Mapping[str, tuple[Any, Any]]) -> None:
    """Refuse to copy a tensor that shares memory with another, if one of the two is written.

    `arguments` has each tensor argument as it was given and as the kernel would get it.
    """
    tensors = [
        (name, given, given is not passed)
        for name, values in arguments.items()
        for given, passed in zip(*map(leaves, values), strict=True)
    ]
    for (name, tensor, is_copy), (other_name, other, other_is_copy) in itertools.combinations(tensors, 2):
        if (is_copy or other_is_copy) and (name in written or other_name in written) and _overlap(tensor, other):
            raise RuntimeError(
                f"{op}: `{name}` and `{other_name}` overlap, and one of them has to be copied into the kernel's "
                "layout, where it would miss the writes to the other. Pass tensors in that layout, or a clone."
            )


def _span(tensor: Any) -> int:
    """Return the number of elements from the tensor's first to its last."""
    return (
        1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        if tensor.numel()
        else 0
    )


def _overlap(first: Any, second: Any) -> bool:
    first, second = sorted((first, second), key=torch.Tensor.data_ptr)
    distance = second.data_ptr() - first.data_ptr()
    if first.device != second.device or not second.numel() or distance >= _span(first) * first.element_size():
        return False
    unit = math.gcd(distance, first.element_size(), second.element_size())
    return _interleaved_views_meet(_in_units(first, unit, 0), _in_units(second, unit, distance // unit))


def _in_units(tensor: Any, unit: int, offset: int) -> tuple[Any, ...]:
    width = tensor.element_size() // unit
    return (*tensor.shape, width), (*(step * width for step in tensor.stride()), 1), offset, _span(tensor) * width


@functools.lru_cache(256)
def _interleaved_views_meet(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    """Return whether two views share an element, by marking them. Parts of a packed tensor interleave but do not."""
    marks = torch.zeros(max(offset + span for *_, offset, span in (first, second)), dtype=torch.bool, device="cpu")
    marks.as_strided(*first[:3]).fill_(True)
    return bool(marks.as_strided(*second[:3]).any())


def device_of(*values: Any) -> Any:
    """Return the first device that is not the CPU, if any. A GPU kernel may also take CPU tensors, such as lengths."""
    return next((tensor.device for tensor in leaves(values) if not tensor.is_cpu), torch.device("cpu"))


def dtype_of(*values: Any) -> Any:
    return next((tensor.dtype for tensor in leaves(values)), None)
