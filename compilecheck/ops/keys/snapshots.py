"""Decides how each part of a constant is compared, and keeps the constant as it was when it was passed.

- A container, a dataclass, a closure or another object with an `==` counts by content, and is kept as a copy.
- A class, a module or what a module defines counts by its name.
- Any other object counts by identity, and is kept by a weak reference.
"""

import copy
import enum
import functools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType
from typing import Any

import torch

from ...values.classes import LITERALS
from . import kinds
from .kinds import Address, Identity
from .state import State, cell_value, is_generated
from .trees import Tree, as_tree, from_tree, holds_a_tensor, leaves_of
from .uses import Use, uses_in


@dataclass(frozen=True)
class _Part:
    """Holds a leaf that counts by content or by name."""

    value: object
    key: Hashable
    size: int = 1
    is_opaque: bool = False
    is_name: bool = False


class _Closure:
    """Stands for the class of a nested function in a tree. It makes a function from what that closes over."""

    def __init__(self, function: FunctionType) -> None:
        self._code, self._scope = function.__code__, function.__globals__
        self._names = {name: getattr(function, name) for name in ("__name__", "__qualname__", "__module__", "__doc__")}
        module = kinds.module_name(self._scope.get("__name__"))
        self.key = self._code, module, Address(id(self._scope)), function.__name__

    def __call__(self, parts: list[Any]) -> FunctionType:
        cells, defaults, keyword_defaults, annotations, attributes = parts
        function = FunctionType(self._code, self._scope, None, defaults, tuple(map(CellType, cells)))
        function.__kwdefaults__, function.__annotations__, function.__dict__ = keyword_defaults, annotations, attributes
        for name, value in self._names.items():
            setattr(function, name, value)
        return function


class Snapshot:
    """Holds a constant as it was passed. It equals the snapshot of any value that is the same constant."""

    def __init__(self, value: object, subject: str) -> None:
        try:
            self._tree = _classified(as_tree(value), ())
        except _HoldsTensor:
            raise holds_a_tensor(subject) from None
        except RecursionError:
            raise TypeError(f"{subject} holds itself, or is nested too deeply. Pass a flat copy of it.") from None
        self.key = _key(self._tree)
        self._hash = hash(self.key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self.key == other.key

    def detach(self) -> None:
        """Copy what could still be changed through the value that was passed."""
        self._tree = _detached(self._tree)

    def value(self) -> Any:
        """Return a value like the one that was passed. It raises `ReferenceError` if one of its objects is gone."""
        return from_tree(self._tree, _leaf_value)

    @functools.cached_property
    def objects(self) -> list[Identity]:
        """Return the parts that count by identity."""
        return [leaf for leaf in leaves_of(self._tree) if isinstance(leaf, Identity)]

    @functools.cached_property
    def is_portable(self) -> bool:
        """Return whether the key tells this value from every other, in any process."""
        classes = (kind for kind in _classes(self._tree) if isinstance(kind, type) and kind is not MethodType)
        has_names = all(map(kinds.import_name, classes))
        return has_names and not (self.objects or any(part.is_opaque for part in self._parts()))

    @functools.cached_property
    def has_references(self) -> bool:
        """Return whether it refers to something that the program can change without changing the key."""
        names = (part.value for part in self._parts() if part.is_name)
        return bool(self.objects) or not all(kinds.is_fixed(kinds.import_name(value)) for value in names)

    @functools.cached_property
    def is_immutable(self) -> bool:
        """Return whether the parts that count by content can never change."""
        return all(map(_is_immutable_class, _classes(self._tree))) and all(
            part.is_name or type(part.value) in LITERALS or isinstance(part.value, enum.Enum) for part in self._parts()
        )

    @functools.cached_property
    def size(self) -> int:
        return 1 + sum(part.size for part in self._parts())

    def _parts(self) -> Iterator[_Part]:
        return (leaf for leaf in leaves_of(self._tree) if isinstance(leaf, _Part))


class _HoldsTensor(Exception):
    pass


def _classified(tree: Tree, opening: tuple[FunctionType, ...]) -> Tree:
    kind, content = tree
    if kind is not None:
        return kind, tuple([_classified(part, opening) for part in content])
    if type(content) in LITERALS:
        return None, _Part(content, kinds.literal_key(content))
    if isinstance(content, torch.Tensor):
        raise _HoldsTensor
    if type(content) in (set, frozenset):
        return type(content), tuple([_classified(as_tree(item), opening) for item in content])
    if isinstance(content, MethodType):
        function = content.__func__
        leaf = _Part(function, Identity(function), is_name=True) if kinds.import_name(function) else Identity(function)
        return MethodType, ((None, leaf), _classified(as_tree(content.__self__), opening))
    if kinds.import_name(content):
        return None, _Part(content, Identity(content), is_name=True)
    if isinstance(content, FunctionType):
        return _closure(content, opening) or (None, Identity(content))
    state = State(opens_objects=False).add(content)
    if state.objects or state.tensors or not state.is_complete:
        return None, Identity(content)
    return None, _Part(content, state.key, state.size, state.is_opaque)


def _closure(function: FunctionType, opening: tuple[FunctionType, ...]) -> Tree | None:
    """Return the tree of a nested function, or `None` if a copy could not stand in for it."""
    code, cells = function.__code__, [cell_value(cell) for cell in function.__closure__ or ()]
    assigns = any(Use((), is_write=True) in uses_in(code).local.get(name, ()) for name in code.co_freevars)
    is_foreign = is_generated(function) or kinds.is_fixed(function.__globals__.get("__name__"))
    if assigns or is_foreign or function in opening or any(cell is kinds.MISSING for cell in cells):
        return None
    parts = tuple(cells), function.__defaults__, function.__kwdefaults__, function.__annotations__, vars(function)
    try:
        tree = _Closure(function), tuple(_classified(as_tree(part), (*opening, function)) for part in parts)
    except (_HoldsTensor, RecursionError):
        return None
    return None if Identity(function) in leaves_of(tree) else tree


def _key(tree: Tree) -> Hashable:
    kind, content = tree
    if kind is None:
        return content if isinstance(content, Identity) else content.key
    keys = frozenset(map(_key, content)) if kind is set or kind is frozenset else tuple(map(_key, content))
    return kind.key if isinstance(kind, _Closure) else Identity(kind), keys


def _detached(tree: Tree) -> Tree:
    """Copy the unhashable leaves. By convention a hashable one never changes, and code may compare it with `is`."""
    kind, content = tree
    if kind is not None:
        return kind, tuple(map(_detached, content))
    if isinstance(content, Identity) or isinstance(content.value, Hashable):
        return tree
    return None, _Part(copy.deepcopy(content.value), content.key, content.size, content.is_opaque)


def _leaf_value(leaf: Identity | _Part) -> object:
    if isinstance(leaf, _Part):
        return leaf.value
    if (value := leaf.get()) is None:
        raise ReferenceError
    return value


def _classes(tree: Tree) -> Iterator[Any]:
    kind, content = tree
    if kind is not None:
        yield kind
        for part in content:
            yield from _classes(part)


def _is_immutable_class(kind: Any) -> bool:
    is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    return isinstance(kind, type) and (is_frozen or issubclass(kind, tuple | frozenset | MethodType))
