"""Takes containers apart and puts copies of them together. Dynamo traces the first step, and so guards each part."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

import torch

from ..._torch.wrapping.traced_values import (
    BoundMethod,
    Outside,
    Unreal,
    attribute_names,
    constant_when_traced,
    is_from_outside,
)
from ...values.classes import KEPT, slot_names
from . import kinds

Tree = tuple[Any, Any]
"""Holds a container's class and the trees of its parts, or `None` and a value that is not taken apart."""

_SCALARS = (type(None), bool, int, float, str, bytes)


def as_tree(value: Any, keeps_outside: bool = False) -> Tree:
    """Take a value apart. With `keeps_outside`, for traced code only, an object from before the call stays whole."""
    if isinstance(value, _SCALARS):
        return None, value
    if keeps_outside and is_from_outside(value):
        return None, value
    if isinstance(value, torch.Size):
        return torch.Size, _as_trees(value, keeps_outside)
    if isinstance(value, (tuple, list)):
        return (type(value), _as_trees(value, keeps_outside)) if _has_only_items(type(value)) else (None, value)
    if isinstance(value, dict):
        return (type(value), _as_trees(value.items(), keeps_outside)) if _has_only_items(type(value)) else (None, value)
    if isinstance(value, functools.partial) and _has_only_items(type(value)):
        return functools.partial, _as_trees((value.func, value.args, value.keywords), keeps_outside)
    if not isinstance(value, (type, FunctionType)) and _is_dataclass(type(value)):
        return type(value), _as_trees(_attributes(value), keeps_outside)
    return None, value


def _as_trees(values: Any, keeps_outside: bool) -> tuple[Tree, ...]:
    return tuple([as_tree(value, keeps_outside) for value in values])


def _attributes(value: Any) -> list[tuple[str, Any]]:
    """Return the attributes, less any tensor that a `cached_property` holds, since a copy can compute it again."""
    if not torch.compiler.is_dynamo_compiling():
        found = list(kinds.own_attributes(value).items())
    else:
        found = [(name, getattr(value, name)) for name in _with_slots(type(value), attribute_names(value)).split()]
    return [
        (name, part) for name, part in found if not (isinstance(part, torch.Tensor) and _is_cached(type(value), name))
    ]


@constant_when_traced
def _has_only_items(kind: type) -> bool:
    """Return whether the items are all there is to the class. A subclass may add attributes and behaviour."""
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_make") and not kind.__dictoffset__
    return is_named_tuple or kind in (tuple, list, dict, OrderedDict, functools.partial)


@constant_when_traced
def _is_dataclass(kind: type) -> bool:
    return kinds.is_plain_dataclass(kind)


@constant_when_traced
def _is_cached(kind: type, name: str) -> bool:
    return kinds.is_cached_property(kind, name)


@constant_when_traced
def _with_slots(kind: type, names: str) -> str:
    return " ".join(name for name in dict.fromkeys([*slot_names(kind), *names.split()]) if name != KEPT)


def from_tree(tree: Tree, leaf: Callable[[Any], object]) -> Any:
    """Return a new value with the tree's containers, and with what `leaf` makes of all else."""
    kind, content = tree
    if kind is None:
        return leaf(content)
    parts = [from_tree(part, leaf) for part in content]
    if kind is functools.partial:
        return functools.partial(parts[0], *parts[1], **parts[2])
    if kind is MethodType:
        return MethodType(*parts)
    if not dataclasses.is_dataclass(kind):
        return tuple.__new__(kind, parts) if hasattr(kind, "_make") else kind(parts)
    value: Any = object.__new__(kind)  # type: ignore[arg-type]
    for name, part in parts:
        object.__setattr__(value, name, part)
    return value


def leaves_of(tree: Tree) -> Iterator[Any]:
    kind, content = tree
    if kind is None:
        yield content
    else:
        for part in content:
            yield from leaves_of(part)


def from_trace(tree: Any, subject: str) -> Tree:
    """Return the tree that traced code has made, with its classes resolved. Its leaves may be `Outside` objects."""
    kind, content = tree
    if kind is not None:
        return kind.value if isinstance(kind, Outside) else kind, tuple(from_trace(part, subject) for part in content)
    if isinstance(content, BoundMethod):
        return MethodType, ((None, content.function), from_trace((None, content.receiver), subject))
    if isinstance(content, Unreal):
        raise holds_a_tensor(subject) if issubclass(content.kind, torch.Tensor) else _made_in_trace(subject, content)
    return None, content


def holds_a_tensor(subject: str) -> TypeError:
    return TypeError(
        f"{subject} cannot hold a tensor. Pass only what is needed of it, or make it an argument of an op."
    )


def _made_in_trace(subject: str, value: Unreal) -> TypeError:
    return TypeError(
        f"{subject} holds a `{value.kind.__name__}` that is made inside compiled code. Make it beforehand, or pass a "
        "number, a tuple, a dataclass or a `functools.partial`."
    )
