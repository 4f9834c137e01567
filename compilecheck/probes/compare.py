"""Where two observations differ by more than rounding."""

import cmath
import numbers
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .subject import Observation
from .tensors import is_plain, pieces, readable, same_bytes


@dataclass(frozen=True)
class Precision:
    epsilon: float
    """The size of one rounding."""
    tolerance: float
    """What many roundings in another order may add up to, as a share of the tensor's largest value."""

    def loosened(self) -> "Precision":
        """For a kernel that may take a wholly different path."""
        return Precision(self.epsilon, min(10 * self.tolerance, 0.25))


_DOUBLE = Precision(2**-52, 1e-7)
_SINGLE = Precision(2**-23, 1e-4)
_TF32 = Precision(2**-10, 2e-3)
_BY_DTYPE = {
    torch.float64: _DOUBLE,
    torch.complex128: _DOUBLE,
    torch.float32: _SINGLE,
    torch.complex64: _SINGLE,
    torch.float16: Precision(2**-10, 1e-2),
    torch.bfloat16: Precision(2**-7, 5e-2),
}
_EIGHT_BIT = Precision(2**-3, 0.25)
_SMALLEST_SCALE = 1e-2
"""A result that is zero on paper holds only noise, which has no scale to be measured against."""


@dataclass(frozen=True)
class Difference:
    what: str
    detail: str
    elements: int = 1


def coarsest(dtypes: Iterable[torch.dtype], values: Mapping[str, Any]) -> Precision:
    """A float32 result is only as exact as the least exact step on the way to it."""
    tensors = [value for value in values.values() if isinstance(value, torch.Tensor)]
    floats = {dtype for dtype in (*dtypes, *(t.dtype for t in tensors)) if dtype.is_floating_point or dtype.is_complex}
    precisions = [_BY_DTYPE.get(dtype, _EIGHT_BIT) for dtype in floats]
    may_use_tf32 = torch.float32 in floats and any(tensor.is_cuda for tensor in tensors)
    return max([*precisions, _TF32 if may_use_tf32 else _DOUBLE], key=lambda precision: precision.tolerance)


def differences(expected: Observation, actual: Observation, precision: Precision) -> list[Difference]:
    if expected.values.keys() != actual.values.keys():
        odd = sorted(expected.values.keys() ^ actual.values.keys())[0]
        return [Difference("the output", f"only one of them has {odd}")]
    pairs = [(what, value, actual.values[what]) for what, value in expected.values.items()]
    if expected.ran_backward and not actual.backward_error:
        # Whether an unused input gets zeros or no gradient at all differs by design.
        for what, either in (actual.gradients | expected.gradients).items():
            zeros = either.new_zeros(()).expand(either.shape) if either.layout is torch.strided else either * 0
            pairs.append((what, expected.gradients.get(what, zeros), actual.gradients.get(what, zeros)))
    found = (_difference(what, first, second, precision.tolerance) for what, first, second in pairs)
    return [difference for difference in found if difference]


def first_difference(expected: Mapping[str, Any], actual: Mapping[str, Any], precision: Precision) -> Difference | None:
    return next(iter(differences(Observation(dict(expected)), Observation(dict(actual)), precision)), None)


def _difference(what: str, expected: Any, actual: Any, tolerance: float) -> Difference | None:
    if expected is actual:
        return None
    expected, actual = comparable(expected), comparable(actual)
    if isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor):
        return _tensor_difference(what, expected, actual, tolerance)
    if isinstance(expected, numbers.Complex) and isinstance(actual, numbers.Complex):
        if isinstance(expected, int) or isinstance(actual, int):
            same = bool(expected == actual)
        else:
            a, b = complex(expected), complex(actual)
            close = cmath.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance * _SMALLEST_SCALE)
            same = close or (cmath.isnan(a) and cmath.isnan(b))
    elif isinstance(expected, str | bytes | None):
        same = type(expected) is type(actual) and expected == actual
    else:
        same = type(expected).__name__ == type(actual).__name__  # other objects have no value we can read
    return None if same else Difference(what, f"it is {_brief(actual)} instead of {_brief(expected)}")


def _tensor_difference(what: str, expected: torch.Tensor, actual: torch.Tensor, tolerance: float) -> Difference | None:
    if expected.is_nested and actual.is_nested:
        expected, actual = (torch.cat([part.flatten() for part in t.unbind()]) for t in (expected, actual))
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return Difference(what, f"it is {_brief(actual)} instead of {_brief(expected)}")
    if expected.is_meta or not expected.numel():
        return None
    expected, actual = _dense(expected), _dense(actual)
    if is_plain(expected) and is_plain(actual) and same_bytes(expected, actual):
        return None
    is_inexact = expected.is_floating_point() or expected.is_complex()
    allowed = tolerance * max(largest(expected), _SMALLEST_SCALE) if is_inexact else None
    count, widest, worst = 0, 0.0, []
    for origin, (wanted, got) in pieces(expected, actual):
        gaps = _gaps(_widened(wanted), _widened(got).to(wanted.device), allowed)
        count += int(gaps.count_nonzero())
        if (gap := float(gaps.max())) > widest:
            widest, worst = gap, [start + at for start, at in zip(origin, unravel(gaps.argmax(), gaps), strict=True)]
    if not count:
        return None
    detail = f"it holds {_brief(actual[tuple(worst)].item())} instead of {_brief(expected[tuple(worst)].item())}"
    if worst:
        detail = f"{count:,} of {expected.numel():,} elements differ; at {worst} {detail}"
    return Difference(what, detail, count)


def largest(tensor: torch.Tensor) -> float:
    """The largest finite magnitude."""
    parts = (_widened(part) for _, (part,) in pieces(tensor.detach()) if part.numel())
    return max((float(part.abs().nan_to_num(0, 0, 0).max()) for part in parts), default=0.0)


def unravel(position: torch.Tensor | int, tensor: torch.Tensor) -> tuple[int, ...]:
    index, rest = [], int(position)
    for size in reversed(tensor.shape):
        rest, at = divmod(rest, size)
        index.append(at)
    return tuple(reversed(index))


def _gaps(expected: torch.Tensor, actual: torch.Tensor, allowed: float | None) -> torch.Tensor:
    """Zero wherever they agree."""
    if allowed is None:
        return (actual != expected).to(torch.uint8)
    close = torch.isclose(actual, expected, rtol=0, atol=allowed, equal_nan=True)
    return (actual - expected).abs().nan_to_num(torch.inf).where(~close, 0)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def comparable(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return readable(value)
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufc":
        return torch.from_numpy(numpy.array(value))
    return value


def _brief(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return f"{value:.6g}" if isinstance(value, float) else repr(value)[:80]
