"""Writes a value down: as `-i` would take it, and as Python source for a script that shows a finding."""

import math
import reprlib
import textwrap
from collections.abc import Collection, Iterable, Mapping

import torch

from ..model.audit import Argument
from ..model.specs import TensorSpec
from .tensors import is_plain, packed_as_uint8

_MOST_FLOATS = 4096
_MOST_INTEGERS = 65536
"""More integers than floats are written out, since indices and lengths cannot be made up."""


class _NoLiteral(Exception):
    pass


def as_arguments(values: Mapping[str, object], keywords: Collection[str]) -> tuple[Argument, ...]:
    return tuple(Argument(name, spell(value), source_of(value), name in keywords) for name, value in values.items())


def spell(value: object) -> str:
    if isinstance(value, torch.Tensor) and not value.is_nested:
        return spell_tensor(value.dtype, value.shape, value.device, value.requires_grad)
    if isinstance(value, int | float | str | bytes | torch.dtype | None):
        return reprlib.repr(value)
    if type(value) in (list, tuple):
        assert isinstance(value, list | tuple)
        return f"[{', '.join(map(spell, value[:4]))}{', ...' if len(value) > 4 else ''}]"
    return f"<{type(value).__name__}>"


def spell_tensor(dtype: torch.dtype, shape: Iterable[int], device: object = "cpu", requires_grad: bool = False) -> str:
    place = None if str(device) == "cpu" else str(device)
    return str(TensorSpec(str(dtype).removeprefix("torch."), tuple(shape), place, requires_grad))


def source_of(value: object) -> str | None:
    try:
        return _source(value)
    except _NoLiteral:
        return None


def _source(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return _tensor(value)
    if isinstance(value, torch.device):
        return f"torch.{value!r}"
    if type(value) in (type(None), bool, int, str, bytes) or isinstance(value, torch.dtype | torch.layout):
        return repr(value)
    if isinstance(value, float | complex):
        return _number(value, 17)
    if isinstance(value, list) or type(value) in (tuple, torch.Size):
        assert isinstance(value, list | tuple)
        items = "".join(f"{_source(item)}, " for item in value)
        return f"[{items[:-2]}]" if isinstance(value, list) else f"({items.rstrip()})"
    if type(value) is dict:
        return f"{{{', '.join(f'{_source(key)}: {_source(item)}' for key, item in value.items())}}}"
    raise _NoLiteral


def _number(value: float | complex, digits: int) -> str:
    if isinstance(value, complex):
        return f"complex({_number(value.real, digits)}, {_number(value.imag, digits)})"
    if isinstance(value, int):
        return repr(value)
    return repr(float(f"{value:.{digits}g}")) if math.isfinite(value) else f'float("{value}")'


def _tensor(tensor: torch.Tensor) -> str:
    if not is_plain(tensor) or packed_as_uint8(tensor) is not tensor:
        raise _NoLiteral
    text = _values(tensor.detach())
    if not tensor.is_cpu:
        text += f'.to("{tensor.device}")'
    if not tensor.is_contiguous():
        text = f"with_strides({text}, {tensor.stride()})"
    return f"{text}.requires_grad_()" if tensor.requires_grad else text


def _values(tensor: torch.Tensor) -> str:
    is_inexact, shape = tensor.is_floating_point() or tensor.is_complex(), tuple(tensor.shape)
    if tensor.numel() <= (_MOST_FLOATS if is_inexact else _MOST_INTEGERS):
        digits = 17 if tensor.dtype in (torch.float64, torch.complex128) else 9
        numbers = ", ".join(_number(number, digits) for number in tensor.flatten().tolist())
        if len(numbers) > 60:
            numbers = "\n" + textwrap.indent(textwrap.fill(numbers, 110, break_on_hyphens=False), "    ") + "\n"
        return f"torch.tensor([{numbers}], dtype={tensor.dtype}).reshape({shape})"
    sample = tensor[(0,) * (tensor.dim() - 1)][:_MOST_FLOATS] if tensor.dim() else tensor
    if tensor.is_complex():
        return f"torch.randn({shape}, dtype={tensor.dtype})"
    if is_inexact:
        low, high = (_number(float(end), 4) for end in sample.double().nan_to_num(0, 0, 0).aminmax())
        return f"torch.empty({shape}).uniform_({low}, {high}).to({tensor.dtype})"
    low, high = (repr(int(end)) for end in sample.long().aminmax())
    return f"torch.randint({low}, {high} + 1, {shape}).to({tensor.dtype})"
