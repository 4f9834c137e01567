"""Answers questions about a value's class."""

import re
import sys
from pathlib import Path
from types import BuiltinFunctionType, EllipsisType, MemberDescriptorType

import torch

LITERALS = frozenset({
    type(None), EllipsisType, bool, int, float, complex, str, bytes, range,
    torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme,
})  # fmt: skip
KEPT = "_compilecheck_kept"
"""The attribute in which a model holds what an op has built for it. It is no part of the model's state."""

_IMMUTABLE_TYPE = 1 << 8
_LOWEST_HEAP = 2**22


def is_standard(module: object) -> bool:
    return str(module).partition(".")[0] in sys.stdlib_module_names


def has_native_state(kind: type) -> bool:
    """Return whether instances may hold more than their `__dict__` and slots show."""
    return any(map(is_native_class, kind.__mro__[:-1]))


def is_native_class(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE) or isinstance(vars(kind).get("__new__"), BuiltinFunctionType)


def slot_names(kind: type) -> list[str]:
    bases = (vars(base) for base in reversed(kind.__mro__) if "__slots__" in vars(base))
    return [name for base in bases for name, found in base.items() if isinstance(found, MemberDescriptorType)]


def looks_like_address(value: object) -> bool:
    """Return whether it is an integer in the range where processes have their memory."""
    if type(value) is not int or not _LOWEST_HEAP <= value < 2**56:
        return False
    # Debian's Python has its heap among numbers that could be sizes or seeds. Those are seldom aligned like a tensor.
    return value >= 2**40 or (value % 64 == 0 and value % 4096 != 0 and _is_on_the_heap(value))


def _is_on_the_heap(address: int) -> bool:
    maps = Path("/proc/self/maps").read_bytes() if sys.platform == "linux" else b""
    heaps = re.findall(rb"(?m)^(\w+)-(\w+) .*\[heap\]$", maps)
    return any(int(start, 16) <= address < int(end, 16) for start, end in heaps)
