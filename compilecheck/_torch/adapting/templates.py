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


def filled(template: Any, tensors: Sequence[torch.Tensor], integers: Sequence[int] = ()) -> Any:
    """Return the value that the template describes."""
    kind = type(template)
    if kind is Slot:
        if template.kind is Kind.TENSOR:
            return tensors[template.index]
        return tensors[template.index].numpy() if template.kind is Kind.ARRAY else integers[template.index]
    if kind is Nested:
        items = [filled(item, tensors, integers) for item in template.items]
        if template.kind is dict:
            return dict(zip(template.keys, items, strict=True))
        return template.kind(*items) if hasattr(template.kind, "_fields") else template.kind(items)
    return template.get() if kind is Held else template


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
