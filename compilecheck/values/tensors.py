"""Reads the elements and the bytes of one tensor."""

import re
import sys
from collections.abc import Iterator
from typing import Any

import torch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 2**22


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether it is dense, with memory of its own that can be read byte by byte."""
    special = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not special


def is_array(value: object) -> bool:
    """Return whether it is a NumPy array or number of a dtype that torch has."""
    numpy: Any = sys.modules.get("numpy")
    return bool(numpy and isinstance(value, numpy.ndarray | numpy.generic) and _is_torch_dtype(value.dtype))


def _is_torch_dtype(dtype: Any) -> bool:
    return bool(dtype.isnative and dtype.char in "?bBhHiIlLqefdFD")


def packed_as_uint8(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor, or its bytes if its dtype is narrower than a byte. Such a dtype cannot be converted."""
    is_packed = re.match(r"torch\.(float4|bits|u?int[1-7]$)", str(tensor.dtype))
    return tensor.view(torch.uint8) if is_packed else tensor


def has_arithmetic(tensor: torch.Tensor) -> bool:
    """Return whether it is a plain tensor of floats that torch can compute with."""
    return bool(is_plain(tensor) and tensor.is_floating_point() and tensor.itemsize > 1)


def at_least_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def extent_of(tensor: torch.Tensor) -> int:
    """Return the number of elements from the tensor's first to its last, with any gaps."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(last + 1) if tensor.numel() else 0


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of the elements as integers."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.itemsize not in _INTEGERS else tensor
    return tensor.view(_INTEGERS[tensor.itemsize])


def same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compare two tensors so that NaN equals itself."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return all(torch.equal(left.to(right.device), right) for _, (left, right) in chunks(bits(first), bits(second)))


def chunks(*tensors: torch.Tensor) -> Iterator[tuple[list[int], list[torch.Tensor]]]:
    """Yield matching parts of tensors of one shape, each with the index of its first element, to save memory."""
    shape = tensors[0].shape
    if shape.numel() <= _CHUNK:
        yield [0] * len(shape), list(tensors)
        return
    axis = next(axis for axis, size in enumerate(shape) if size > 1)
    step = max(_CHUNK * shape[axis] // shape.numel(), 1)
    for start in range(0, shape[axis], step):
        length = min(step, shape[axis] - start)
        for origin, parts in chunks(*(tensor.narrow(axis, start, length) for tensor in tensors)):
            origin[axis] += start
            yield origin, parts


def largest(tensor: torch.Tensor, below: float = torch.inf) -> float:
    """Return the largest finite magnitude, or the largest under a bound."""
    magnitudes = (at_least_float32(part).abs() for _, (part,) in chunks(tensor.detach()) if part.numel())
    return max((float(part.where(part < below, 0).max()) for part in magnitudes), default=0.0)


def unravel(position: torch.Tensor | int, tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(map(int, torch.unravel_index(torch.tensor(int(position), device="cpu"), tensor.shape)))
