"""Makes a tensor like a given one, in another layout or size."""

from collections.abc import Callable

import torch

from ..values.tensors import is_plain

LARGEST_VARIED = 16 * 2**20
"""Inputs of more bytes than this are not varied."""
TILE = 64
_SHIFT = 16


def transposed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor


def interleaved(tensor: torch.Tensor) -> torch.Tensor:
    return _in_wider_rows(tensor, lambda width: 2 * width, slice(None, None, 2))


def padded(tensor: torch.Tensor) -> torch.Tensor:
    # By a whole tile, so that each row stays as aligned as it was.
    return _in_wider_rows(tensor, lambda width: width + TILE, slice(-TILE)) if tensor.dim() > 1 else tensor


def shifted(tensor: torch.Tensor) -> torch.Tensor:
    """Return a contiguous copy that starts inside its storage, and is still aligned for vector loads."""
    return tensor.new_zeros(tensor.numel() + _SHIFT)[_SHIFT:].view(tensor.shape).copy_(tensor)


def expanded(tensor: torch.Tensor) -> torch.Tensor:
    """Return the first element throughout, as the gradient of a `sum()` is. The storage has room for a dense read."""
    flat = tensor.flatten().clone()
    return flat.as_strided(tensor.shape, (0,) * tensor.dim())


def _in_wider_rows(tensor: torch.Tensor, widen: Callable[[int], int], part: slice) -> torch.Tensor:
    if not tensor.dim() or not is_plain(tensor):
        return tensor
    return tensor.new_zeros((*tensor.shape[:-1], widen(tensor.shape[-1])))[..., part].copy_(tensor)


def resized(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Return the tensor in this shape. It grows by repeating its last elements, which keeps their range and order."""
    if shape == tuple(tensor.shape) or not tensor.numel():
        return tensor
    twin = torch.empty_permuted(shape, tensor.dim_order(), dtype=tensor.dtype, device=tensor.device)
    tensor = tensor[tuple(map(slice, shape))]
    for axis, size in enumerate(shape):
        if extra := size - tensor.shape[axis]:
            tensor = torch.cat([tensor, tensor.narrow(axis, -1, 1).repeat_interleave(extra, axis)], axis)
    return twin.copy_(tensor)
