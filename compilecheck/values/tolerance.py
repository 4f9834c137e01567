"""Decides by how much each element of a result may differ from the expected one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch

from .tensors import is_plain, largest, packed_as_uint8

_SHARES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""What many roundings in another order may add up to, as a share of a tensor's scale."""
TF32_EPSILON = 2**-10
"""Triton's `tl.dot` rounds float32 to TF32 by default, and torch's products do so on request."""
_TF32_SHARE = 2e-3
_LARGEST_SHARE = 0.25
_SMALLEST_MASK_VALUE = 9e3
_NOISE_OF_INPUTS = 16 * 2**-23
_LARGEST_FLOOR = 1e-2


@dataclass(frozen=True)
class Tolerance:
    """By default an element may differ only in its last digits."""

    is_exact: bool = False
    share: float | None = None
    """If given, an element may also be off by this share of its tensor's scale, or by its dtype's if that is larger."""
    floor: float = 0.0
    """This is the absolute tolerance for a result that is mathematically zero, and so holds only rounding errors."""
    factor: float = 1.0
    excused: Mapping[object, torch.Tensor] = field(default_factory=dict)
    """For a tensor's label, the elements that may hold anything."""

    @classmethod
    def estimated(cls, inputs: Iterable[object] = (), dtypes: Iterable[torch.dtype] = ()) -> "Tolerance":
        """Estimate the rounding of a computation from its inputs, and from other dtypes that it computes in."""
        tensors = [value for value in inputs if isinstance(value, torch.Tensor) and is_plain(value)]
        floats = [tensor for tensor in tensors if tensor.dtype in _SHARES and packed_as_uint8(tensor) is tensor]
        shares = [_SHARES.get(dtype, 0.0) for dtype in (*dtypes, *(tensor.dtype for tensor in floats))]
        shares += [_TF32_SHARE for tensor in floats if tensor.is_cuda and tensor.dtype is torch.float32]
        share, top = max(shares, default=0.0), max(map(scale_of, floats), default=0.0)
        return cls(share=share, floor=min(_NOISE_OF_INPUTS * top, _LARGEST_FLOOR * share))

    def loosened(self) -> "Tolerance":
        """Return ten times the tolerance, for a kernel that may use another algorithm on other arguments."""
        return replace(self, factor=10.0)

    def bounds(self, expected: torch.Tensor, dtype: torch.dtype) -> tuple[float, float]:
        """Return the relative and the absolute tolerance for a tensor that was computed in this dtype."""
        if self.is_exact:
            return 0.0, 0.0
        info = torch.finfo(dtype)
        relative = info.eps * (1 if info.bits == 8 else 2 if info.bits == 16 else 64)
        # float16 and float8 results are often subnormal. A wider dtype may flush such a number to zero.
        absolute = info.tiny * relative if info.tiny > 1e-30 else info.tiny
        if self.share is not None:
            share = min(self.factor * max(self.share, _SHARES.get(dtype.to_real(), 0.0)), _LARGEST_SHARE)
            relative, absolute = max(relative, share), absolute + share * scale_of(expected) + self.factor * self.floor
        return relative, absolute


EXACT, LAST_DIGITS = Tolerance(is_exact=True), Tolerance()


def scale_of(tensor: torch.Tensor) -> float:
    """Return the largest finite magnitude, apart from a mask such as -1e9."""
    top = largest(tensor)
    while top >= _SMALLEST_MASK_VALUE and (rest := largest(tensor, below=0.9 * top)) < top / 100:
        top = rest
    return top
