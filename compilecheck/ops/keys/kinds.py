"""Answers questions about a value's class, its name and its identity."""

import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

from ..._torch.wrapping.schemas import path_of_op
from ...values.classes import KEPT, has_native_state, is_standard, slot_names

MISSING: Any = dataclasses.MISSING

_PURE_MODULES = frozenset({
    "abc", "bisect", "builtins", "cmath", "collections", "contextlib", "copy", "copyreg", "dataclasses", "enum",
    "fractions", "functools", "heapq", "inspect", "itertools", "logging", "math", "numbers", "operator", "re",
    "statistics", "string", "struct", "textwrap", "types", "typing", "warnings",
})  # fmt: skip
_OWN_PACKAGE = __name__.partition(".")[0]


class Identity:
    """Stands for an object in a key. It keeps the object alive only if Python has no weak reference for it."""

    __slots__ = ("_id", "get", "is_weak")

    def __init__(self, value: object) -> None:
        self._id, self.is_weak = id(value), bool(type(value).__weakrefoffset__)
        self.get: Callable[[], Any] = weakref.ref(value) if self.is_weak else lambda: value

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return type(other) is Identity and self._id == other._id and self.get() is other.get()


class Address(int):
    """Holds the `id` of an object in a key. It means nothing to another process."""


def literal_key(value: object) -> Hashable:
    """Return a key that also tells apart 1, 1.0 and True, and 0.0 and -0.0. NaN equals itself in it."""
    kind = type(value)
    return kind.__name__, repr(value) if kind is float or kind is complex or kind is range else value


def is_fixed(module: object) -> bool:
    """Return whether the module is torch's, Python's or ours, whose code no program edits."""
    return is_standard(module) or str(module).partition(".")[0] in ("torch", _OWN_PACKAGE)


def reads_the_environment(module: object) -> bool:
    """Return whether a function of this module, one of torch's or Python's, may depend on more than its arguments."""
    if is_standard(module):
        return str(module).partition(".")[0].lstrip("_") not in _PURE_MODULES
    return str(module).startswith(("torch.distributed", "torch.hub", "torch.serialization"))


def import_name(value: Any) -> str | None:
    """Return the name by which another process would find this very object, if it has one."""
    if isinstance(value, ModuleType):
        return value.__name__ if sys.modules.get(value.__name__) is value else None
    if not callable(value):
        return None
    if path := path_of_op(value):
        return path
    # The `__getattr__` of a Python class could do anything.
    attribute = functools.partial(getattr, value) if has_native_state(type(value)) else own_attributes(value).get
    owner = attribute("__objclass__", None)
    module = owner.__module__ if isinstance(owner, type) else attribute("__module__", None) or type(value).__module__
    for name in (attribute("__qualname__", None), attribute("__name__", None)):
        found: object = sys.modules.get(module) if isinstance(module, str) else None
        for part in str(name).split("."):
            found = getattr(found, part, None)
        if found is value:
            return f"{module_name(module)}.{name}"
    return None


def module_name(name: object) -> str:
    """Return a module's name as all processes know it. A spawned process has another name for the main module."""
    return "__main__" if name == "__mp_main__" else str(name)


def has_equality(kind: type) -> bool:
    """Return whether instances are compared by their content."""
    return class_attribute(kind, "__eq__") is not object.__eq__


def is_definition(value: object) -> bool:
    """Return whether it is a module, a class, or something that a module defines to be called."""
    return isinstance(value, type | ModuleType) or import_name(value) is not None


def is_plain_dataclass(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) and can_be_copied(kind) and not has_native_state(kind)


def can_be_copied(kind: type) -> bool:
    """Return whether an equal copy of an instance behaves as the instance does."""
    has_items_as_attributes = issubclass(kind, dict) and class_attribute(kind, "__getattr__") is not MISSING
    return has_equality(kind) and class_attribute(kind, "__del__") is MISSING and not has_items_as_attributes


def class_attribute(kind: type, name: str) -> Any:
    """Look a name up in a class and its bases, without calling a descriptor."""
    for base in kind.__mro__:
        if name in (attributes := base.__dict__):
            return attributes[name]
    return MISSING


def is_cached_property(kind: type, name: str) -> bool:
    return isinstance(class_attribute(kind, name), functools.cached_property)


def own_attributes(value: object) -> dict[str, Any]:
    """Return the attributes in the object's slots and `__dict__`."""
    slots = {name: found for name in slot_names(type(value)) if (found := getattr(value, name, MISSING)) is not MISSING}
    attributes = {**slots, **(object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {})}
    attributes.pop(KEPT, None)
    return attributes
