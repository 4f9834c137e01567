"""Finds the places in which a value holds other values."""

import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
import sys
from collections.abc import Callable, Collection, Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

from .._torch import custom_ops
from .classes import KEPT, LITERALS, has_native_state, is_standard, slot_names

Parts = dict[Any, Any]

_SEQUENCES = (list, tuple, collections.deque)
_HOLD_DATA = (SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList, collections.ChainMap)
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_MODULE_BOOKKEEPING = frozenset({*vars(torch.nn.Module()), "_is_torch_compile", KEPT}) - {"training"}
_MACHINERY = ("torch._", "torch.library", "torch.distributed.device_mesh", "compilecheck.")
_ABSENT: Any = object()


@dataclasses.dataclass(eq=False)
class Scope:
    """Reads and writes the items of a dict."""

    holder: Any

    def size(self) -> int:
        return len(self.holder)

    def read(self) -> Parts:
        return dict(self.holder.items())

    def write(self, parts: Parts) -> None:
        """Make the holder hold these parts, and none of the others that `read` gives."""
        current = self.read()
        for key in current.keys() - parts.keys():
            self._delete(key)
        for key, part in parts.items():
            if current.get(key, _ABSENT) is not part:
                self._set(key, part)

    def label(self, owner: str, key: Any) -> str:
        return f"{owner}[{key!r}]"

    def _set(self, key: Any, part: object) -> None:
        self.holder[key] = part

    def _delete(self, key: Any) -> None:
        del self.holder[key]


class Items(Scope):
    """Reads and writes the items of a sequence."""

    def read(self) -> Parts:
        return dict(enumerate(self.holder))

    def write(self, parts: Parts) -> None:
        self.holder.clear()
        self.holder.extend(part for _, part in sorted(parts.items(), key=lambda item: item[0]))


class Members(Scope):
    """Reads and writes the members of a set, taken together since they have no names."""

    def read(self) -> Parts:
        return {None: frozenset(self.holder)}

    def write(self, parts: Parts) -> None:
        self.holder.clear()
        self.holder.update(parts[None])

    def label(self, owner: str, key: Any) -> str:
        return f"set({owner})"


@dataclasses.dataclass(eq=False)
class Attributes(Scope):
    """Reads and writes the entries of a `__dict__` that `admits` accepts."""

    admits: Callable[[str, object], bool] = lambda name, value: name != KEPT

    def read(self) -> Parts:
        return {name: value for name, value in list(self.holder.items()) if self.admits(name, value)}

    def label(self, owner: str, key: Any) -> str:
        return f"{owner}.{key}"


@dataclasses.dataclass(eq=False)
class Fields(Scope):
    """Reads and writes attributes that only `getattr` reaches, such as slots."""

    names: Collection[str]

    def size(self) -> int:
        return len(self.names)

    def read(self) -> Parts:
        parts = {}
        for name in self.names:
            with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
                parts[name] = getattr(self.holder, name)
        return parts

    def label(self, owner: str, key: Any) -> str:
        return f"{owner}.{key}"

    def _set(self, key: Any, part: object) -> None:
        (setattr if isinstance(self.holder, type) else object.__setattr__)(self.holder, key, part)

    def _delete(self, key: Any) -> None:
        (delattr if isinstance(self.holder, type) else object.__delattr__)(self.holder, key)


@dataclasses.dataclass(eq=False)
class Globals(Scope):
    names: Collection[str]

    def size(self) -> int:
        return len(self.names)

    def read(self) -> Parts:
        return {name: self.holder[name] for name in self.names if name in self.holder}

    def label(self, owner: str, key: Any) -> str:
        return str(key)


@dataclasses.dataclass(eq=False)
class Cell(Fields):
    """Reads and writes a variable of a closure."""

    variable: str

    def label(self, owner: str, key: Any) -> str:
        return self.variable


class Links(Scope):
    """Holds the references of a value that never change, such as a method's function."""

    def label(self, owner: str, key: Any) -> str:
        return str(key).replace("{}", owner)


def container_scopes(value: Any) -> list[Scope]:
    """Open a dict, a sequence or a dataclass."""
    if isinstance(value, dict):
        return [Scope(value)]
    if isinstance(value, _SEQUENCES):
        return [Items(value)]
    if dataclasses.is_dataclass(type(value)) and not isinstance(value, torch.nn.Module | torch.Tensor):
        return [Fields(value, [field.name for field in dataclasses.fields(value)])]
    return []


def object_scopes(value: Any) -> list[Scope]:
    """Open a container, or an object of any class that holds the program's data."""
    kind = type(value)
    if kind in LITERALS or isinstance(value, type | ModuleType | enum.Enum):
        return []
    if isinstance(value, torch.Tensor):  # torch marks tensors with attributes of its own
        held = Attributes(vars(value), lambda name, part: isinstance(part, torch.Tensor))
        return [held, Fields(value, ["grad"])] if value.is_leaf and value.requires_grad else [held]
    if isinstance(value, torch.nn.Module) and not isinstance(value, torch.jit.ScriptModule):
        own = Attributes(vars(value), lambda name, part: name not in _MODULE_BOOKKEEPING)
        return [*(Attributes(vars(value)[name]) for name in _REGISTRIES), own]
    if isinstance(value, torch.nn.Module):
        return [Links({f"{{}}.{name}": part for name, part in value.state_dict(keep_vars=True).items()})]
    scopes = container_scopes(value) if isinstance(value, (dict, *_SEQUENCES)) else []
    if (is_standard(kind.__module__) and kind not in _HOLD_DATA) or str(kind.__module__).startswith(_MACHINERY):
        return scopes
    if kind.__dictoffset__:
        # A model's output may have each item as an attribute too.
        items = value if isinstance(value, dict) else ()
        attributes = object.__getattribute__(value, "__dict__")
        scopes.append(Attributes(attributes, lambda name, part: name not in items and name != KEPT))
    slots = slot_names(kind)
    return [*scopes, Fields(value, slots)] if slots or not has_native_state(kind) else scopes


@dataclasses.dataclass(frozen=True)
class StateScopes:
    """Opens what outlives a call: objects, and the variables that the user's functions and classes can reach."""

    is_users: Callable[[str], bool]
    """It is given the name of a file."""

    def __call__(self, value: Any) -> list[Scope]:
        if type(value) in LITERALS:
            return []
        if isinstance(value, FunctionType):
            return list(self._function(value))
        if isinstance(value, type):
            return self._class(value) if self._is_users_class(value) else []
        if type(value) is set:
            return [Members(value)]
        if links := _links(value):
            return [Links(links)]
        if not self._is_users_class(type(value)):
            # A library's callable, such as a JIT compiler's function, holds its caches rather than data.
            return [] if callable(value) and not isinstance(value, torch.nn.Module) else object_scopes(value)
        return [*object_scopes(value), Links({type(value).__name__: type(value)})]

    def _function(self, function: FunctionType) -> Iterator[Scope]:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            yield Cell(cell, ["cell_contents"], name)
        if not self.is_users(function.__code__.co_filename):
            return
        scope, names = function.__globals__, dict.fromkeys(names_in(function.__code__))
        if "ops" in names:  # `torch.ops` does not lead to the functions that are registered for an op
            names |= dict.fromkeys(name for name, value in list(scope.items()) if callable(value) and _is_code(value))
        yield Globals(scope, names)
        yield Links({"{}.__defaults__": function.__defaults__, "{}.__kwdefaults__": function.__kwdefaults__})
        for name in names:
            if isinstance(module := scope.get(name), ModuleType) and self._is_users_module(module):
                yield Globals(vars(module), names)

    def _class(self, kind: type) -> list[Scope]:
        attributes = dict(vars(kind))
        methods = {f"{{}}.{name}": found for name, found in attributes.items() if hasattr(type(found), "__get__")}
        data = [name for name in attributes if not name.startswith("__") and f"{{}}.{name}" not in methods]
        return [Fields(kind, data), Links(methods | {base.__name__: base for base in kind.__bases__})]

    def _is_users_class(self, kind: type) -> bool:
        if is_standard(kind.__module__) and kind.__module__ != "__main__":
            return False
        functions = (getattr(found, "__func__", found) for found in vars(kind).values() if _is_code(found))
        files = (function.__code__.co_filename for function in functions if isinstance(function, FunctionType))
        return self._is_users_module(sys.modules.get(kind.__module__)) or any(map(self.is_users, files))

    def _is_users_module(self, module: ModuleType | None) -> bool:
        file = module and vars(module).get("__file__")
        return isinstance(file, str) and self.is_users(file)


def _links(value: Any) -> Parts:
    if isinstance(value, MethodType):
        return {"self": value.__self__, "{}": value.__func__}
    if isinstance(value, BuiltinMethodType):
        return {"self": value.__self__}
    if isinstance(value, staticmethod | classmethod):
        return {"{}": value.__func__}
    if isinstance(value, property):
        return {"{}": value.fget}
    if isinstance(value, functools.partial):
        return {"{}": value.func, "{}.args": value.args, **value.keywords}
    return {f"{{}}.{role}": function for role, function in custom_ops.functions_of(value).items()}


def _is_code(value: object) -> bool:
    return isinstance(value, FunctionType | staticmethod | classmethod) or bool(custom_ops.functions_of(value))


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
