"""Describes nested arguments and results with a placeholder for each tensor, since an op has only flat lists."""

import enum
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch


class Kind(enum.Enum):
    TENSOR = "tensor"
    ARRAY = "array"
    """A NumPy array, which a graph holds as a tensor."""
    FLOAT = "float"
    """A Python float that changes between calls, which a graph holds as a tensor."""
    INTEGER = "integer"
    """A symbolic size."""


@dataclass(frozen=True)
class Slot:
    """Stands for an item of the op's list of tensors, or of its list of integers."""

    kind: Kind
    index: int


@dataclass(frozen=True)
class Nested:
    """Stands for a tuple, a list or a dict."""

    kind: type
    items: tuple[Any, ...]
    keys: tuple[Any, ...] = ()


class Held:
    """Stands for an object that the graph is guarded on. It does not keep that object alive."""

    def __init__(self, value: object) -> None:
        self._id, self._name = id(value), type(value).__qualname__
        self.get: Callable[[], Any] = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Held) and self.get() is other.get()

    def __hash__(self) -> int:
        return self._id

    def __repr__(self) -> str:
        return self._name


def is_container(kind: type) -> bool:
    return kind in (tuple, list, dict, torch.Size) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


Filler = Callable[[Sequence[torch.Tensor], Sequence[int]], Any]
Reader = Callable[[Any, list[torch.Tensor]], bool]


def filler(template: Any) -> Filler:
    """Return a function that makes the value from tensors and integers. It runs at each call, so it skips constants."""
    if type(template) is Slot:
        at = template.index
        if template.kind is Kind.INTEGER:
            return lambda tensors, integers: integers[at]
        convert: Any = {Kind.ARRAY: torch.Tensor.numpy, Kind.FLOAT: torch.Tensor.item}.get(template.kind)
        return lambda tensors, integers: convert(tensors[at]) if convert else tensors[at]
    if type(template) is not Nested:
        return lambda tensors, integers: template.get() if type(template) is Held else template
    kind, keys, items = template.kind, template.keys, list(enumerate(template.items))
    build = (lambda values: dict(zip(keys, values, strict=True))) if kind is dict else getattr(kind, "_make", kind)
    constants = [filler(item)((), ()) if _is_fixed(item) else None for _, item in items]
    slots = [(at, item.index) for at, item in items if _is_tensor(item)]
    others = [(at, filler(item)) for at, item in items if not (_is_fixed(item) or _is_tensor(item))]

    def fill(tensors: Sequence[torch.Tensor], integers: Sequence[int]) -> Any:
        values = constants.copy()
        for at, index in slots:
            values[at] = tensors[index]
        for at, fill_item in others:
            values[at] = fill_item(tensors, integers)
        return build(values)

    return fill


def reader(template: Any) -> Reader:
    """Return a function that appends a value's tensors to a list, and tells whether the value has this template."""
    if _is_tensor(template):
        return lambda value, tensors: isinstance(value, torch.Tensor) and not tensors.append(value)  # type: ignore[func-returns-value]
    if type(template) is not Nested:
        return lambda value, tensors: bool(template_of(value, tensors) == template)
    kind: Any = template.kind
    keys, items = template.keys, list(enumerate(template.items))
    constants = [(at, filler(item)((), ())) for at, item in items if _is_fixed(item)]
    others = [(at, None if _is_tensor(item) else reader(item)) for at, item in items if not _is_fixed(item)]

    def read(value: Any, tensors: list[torch.Tensor]) -> bool:
        if value.__class__ is not kind or len(value) != len(items) or (keys and tuple(value) != keys):
            return False
        values = tuple(value.values()) if keys else value
        for at, constant in constants:
            if (found := values[at]) is not constant and (type(found) is not type(constant) or found != constant):
                return False
        for at, read_item in others:
            if read_item is None and isinstance(values[at], torch.Tensor):
                tensors.append(values[at])
            elif read_item is None or not read_item(values[at], tensors):
                return False
        return True

    return read


def _is_tensor(template: Any) -> bool:
    return type(template) is Slot and template.kind is Kind.TENSOR


def _is_fixed(template: Any) -> bool:
    """Return whether each call can share one value for it."""
    if type(template) is Nested:
        return issubclass(template.kind, tuple) and all(map(_is_fixed, template.items))
    return type(template) not in (Slot, Held)


def template_of(value: Any, tensors: list[torch.Tensor]) -> Any:
    """Return the template of a value, and append its tensors to the list. Any other object stands for itself."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return Slot(Kind.TENSOR, len(tensors) - 1)
    kind = type(value)
    if kind is dict:
        return Nested(dict, tuple([template_of(item, tensors) for item in value.values()]), tuple(value))
    if is_container(kind):
        return Nested(kind, tuple([template_of(item, tensors) for item in value]))
    if (numpy := sys.modules.get("numpy")) and kind is numpy.ndarray:
        tensors.append(torch.from_numpy(value.copy()))
        return Slot(Kind.ARRAY, len(tensors) - 1)
    return value


def leaves_of(template: Any) -> list[Any]:
    return [leaf for item in template.items for leaf in leaves_of(item)] if type(template) is Nested else [template]
