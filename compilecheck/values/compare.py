"""Finds where two results differ."""

import numbers
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..model.log import log_error
from .classes import LITERALS
from .copying import kept
from .tensors import at_least_float32, chunks, is_array, is_plain, packed_as_uint8, same_bytes, unravel
from .tolerance import Tolerance

Values = Mapping[Any, Any]
"""This maps labels to the leaves of a nested value."""


@dataclass(frozen=True)
class Difference:
    what: Any
    detail: str
    elements: int = 1


def differences(expected: Values, actual: Values, tolerance: Tolerance) -> list[Difference]:
    """Return a difference for each label at which they differ. A value that `can_compare` refuses has none."""
    missing = [Difference(what, "it is missing") for what in expected if what not in actual]
    extra = [Difference(what, "it should not be there") for what in actual if what not in expected]
    found = (_difference(what, value, actual[what], tolerance) for what, value in expected.items() if what in actual)
    return [*filter(None, found), *missing, *extra]


def first_difference(expected: Values, actual: Values, tolerance: Tolerance) -> Difference | None:
    return next(iter(differences(expected, actual, tolerance)), None)


def can_compare(value: object) -> bool:
    """Return whether the value has content that an `==` or its elements show."""
    if isinstance(value, torch.Tensor):
        return not value.is_meta
    if isinstance(value, set | frozenset):
        return all(type(member) in LITERALS for member in value)
    if type(value) in LITERALS or is_array(value):
        return True
    try:
        has_equality = type(value).__eq__ is not object.__eq__ and not callable(value)
        return has_equality and (value == value) is True
    except Exception as error:  # a class may refuse in any way
        log_error(f"Comparing a {type(value).__name__}", error)
        return False


def elements_of(value: object) -> torch.Tensor | None:
    """Return the numbers in a tensor, an array or a Python number, as a plain tensor."""
    if isinstance(value, torch.Tensor):
        tensor = packed_as_uint8(value.detach())
        tensor = torch.cat([part.flatten() for part in tensor.unbind()]) if tensor.is_nested else tensor
        return None if tensor.is_meta else tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if is_array(value):
        return kept(value)
    if isinstance(value, float | complex):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.complex128, device="cpu")
    return torch.tensor(value, device="cpu") if isinstance(value, int) and abs(value) < 2**63 else None


def gaps(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """Return how far apart the elements are. It is 1 for unequal integers, and infinite where only one is finite."""
    actual = actual.to(expected.device)
    if not is_inexact(expected):
        return (actual != expected).float()
    expected, actual = at_least_float32(expected), at_least_float32(actual)
    are_equal = (actual == expected) | (actual.isnan() & expected.isnan())
    return (actual - expected).abs().nan_to_num(torch.inf, torch.inf).where(~are_equal, 0)


def is_inexact(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def wrong_elements(
    what: object, expected: Any, actual: Any, tolerance: Tolerance
) -> Iterator[tuple[list[int], torch.Tensor]]:
    """Yield pieces of the gaps between two values of one shape, with zeros wherever the tolerance allows the gap."""
    wanted, got = elements_of(expected), elements_of(actual)
    assert wanted is not None
    assert got is not None
    # A Python float is most often the `item` of a float32 tensor.
    dtype = torch.float32 if isinstance(expected, float | complex) else wanted.dtype
    relative, absolute = tolerance.bounds(wanted, dtype) if is_inexact(wanted) else (0.0, 0.0)
    for origin, (first, second, *excused) in chunks(
        wanted, got, *([tolerance.excused[what]] if what in tolerance.excused else [])
    ):
        gap = gaps(first, second)
        is_wrong = gap > (relative * at_least_float32(first).abs().nan_to_num(0, 0) + absolute if relative else 0)
        yield origin, gap.where(is_wrong & ~excused[0].to(gap.device) if excused else is_wrong, 0)


def _difference(what: object, expected: Any, actual: Any, tolerance: Tolerance) -> Difference | None:
    if expected is actual or (type(expected) in LITERALS and type(actual) in LITERALS and expected == actual):
        return None
    if isinstance(expected, numbers.Real) and isinstance(actual, numbers.Real) and type(expected) is not type(actual):
        expected, actual = float(expected), float(actual)
    unlike = Difference(what, f"it is {_brief(actual)} instead of {_brief(expected)}")
    wanted, got = elements_of(expected), elements_of(actual)
    if wanted is None or got is None:
        if wanted is not None or got is not None or type(expected).__name__ != type(actual).__name__:
            return unlike
        return unlike if can_compare(expected) and can_compare(actual) and expected != actual else None
    if (wanted.shape, wanted.dtype) != (got.shape, got.dtype):
        return unlike
    if not wanted.numel() or (is_plain(wanted) and is_plain(got) and same_bytes(wanted, got)):
        return None
    count, widest, worst = 0, 0.0, []
    for origin, gap in wrong_elements(what, expected, actual, tolerance):
        count += int(gap.count_nonzero())
        if (top := float(gap.max())) > widest:
            widest, worst = top, [start + at for start, at in zip(origin, unravel(gap.argmax(), gap), strict=True)]
    if not count or isinstance(expected, numbers.Number):
        return unlike if count else None
    detail = f"it holds {_brief(got[tuple(worst)].item())} instead of {_brief(wanted[tuple(worst)].item())}"
    if worst:
        detail = f"{count:,} of {wanted.numel():,} elements differ; at {worst} {detail}"
    return Difference(what, detail, count)


def _brief(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{'[...]' if value.is_nested else list(value.shape)}"
    return f"{value:.6g}" if isinstance(value, float) else repr(value)[:80] if can_compare(value) else "another object"
