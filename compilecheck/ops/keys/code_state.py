"""Extends a snapshot to all that code can reach, and hashes it in a way that is the same in every process."""

import enum
import functools
import hashlib
import importlib.util
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ..._torch.wrapping.schemas import is_op_namespace, path_of_op
from ...values.classes import has_native_state, is_native_class
from . import kinds
from .kinds import Address, Identity
from .state import State
from .uses import Import, Use, uses_in

Describe = Callable[[object], Iterable[object] | None]
"""Returns the parts that stand for a value, or `None` for a value that it does not know."""

_MOST_PARTS = 30_000
_BYTECODE_PER_PART = 16
# What these read cannot be told from the code that calls them.
_UNSEEN_BUILTINS = frozenset({"__import__", "eval", "exec", "globals", "open"})
_WRAPPERS = {
    staticmethod: "__func__", classmethod: "__func__", property: "fget", functools.cached_property: "func",
    type(functools.cache(id)): "__wrapped__",
}  # fmt: skip


class CodeState(State):
    """Extends `State` so that functions and classes count with their code, and with the globals that it reads."""

    def __init__(self, describe: Describe = lambda value: None) -> None:
        super().__init__(most_parts=_MOST_PARTS)
        self._describe = describe

    def _open(self, value: Any) -> None:
        if (parts := self._describe(value)) is not None:
            self._push("described", parts)
        elif wrapped := _WRAPPERS.get(type(value)):
            self._push(wrapped, [getattr(value, wrapped)])
        elif isinstance(value, CodeType):
            self.size += len(value.co_code) // _BYTECODE_PER_PART
            self._push(_text_of_code(value), [])
        elif isinstance(value, logging.Logger):
            self.atoms.append("logger")
        else:
            super()._open(value)

    def _follow(self, owner: Any, use: Use) -> None:
        if path_of_op(owner):
            self._push(use.path, [owner])
            return
        if is_op_namespace(owner):  # it makes its attributes on first use
            getattr(owner, use.path[0], None)
        super()._follow(owner, use)

    def _method(self, function: object) -> None:
        self._push("method", [function])

    def _class(self, kind: type) -> None:
        self._push("class", [kind])

    def _function(self, function: FunctionType) -> None:
        is_fixed = kinds.is_fixed(function.__globals__.get("__name__"))
        self.is_opaque |= kinds.reads_the_environment(function.__module__)
        if is_fixed and kinds.import_name(function) and "__wrapped__" not in vars(function):
            self.atoms.append(Identity(function))
            return
        self._push("code", [function.__code__])
        self._captured(function)
        if not is_fixed:
            uses = uses_in(function.__code__)
            self.is_opaque |= any(name in uses.outer for name in _UNSEEN_BUILTINS - function.__globals__.keys())
            self._globals(function)
            for imported in uses.imports:
                self._import(imported, function.__globals__, uses.names)

    def _import(self, imported: Import, scope: dict[str, Any], names: frozenset[str]) -> None:
        """Add what a function could read from a module that it imports. Importing it here could take any time."""
        name = importlib.util.resolve_name("." * imported.level + imported.module, scope.get("__package__"))
        if name not in sys.modules:
            self.is_opaque |= not kinds.is_fixed(name)
            return
        modules = [sys.modules[name], *([] if imported.names else [sys.modules[name.partition(".")[0]]])]
        self.is_opaque |= not kinds.is_fixed(name) and not vars(modules[0]).keys() >= set(imported.names)
        for module in modules:
            for attribute in sorted(names & vars(module).keys()):
                found = vars(module)[attribute]
                if not isinstance(found, ModuleType):
                    self._parts.append((module, (Use((attribute,)),)))
                elif found not in modules:
                    modules.append(found)

    def _named(self, value: Any) -> None:
        self._identity(value)
        home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        home = home or type(value).__module__
        self.is_opaque |= kinds.reads_the_environment(home)
        if isinstance(value, ModuleType):
            # Any of its attributes may be read, and one of `torch.ops` is any op.
            self.is_opaque |= not kinds.is_fixed(home) or is_op_namespace(value)
        elif path_of_op(value) or kinds.is_fixed(home):
            return
        elif not has_native_state(type(value)):
            self._attributes(value)
        elif isinstance(value, type) and not is_native_class(value):
            self.read.add((id(value), None))
            members = [(member.name, member.value) for member in value] if issubclass(value, enum.Enum) else []
            self._push("class", [value.__bases__, *members, *_definitions(value)])
        else:  # native code, which only its package's version describes
            version = vars(sys.modules.get(home.partition(".")[0], sys)).get("__version__")
            self.atoms.append(str(version))
            self.is_opaque |= version is None


def digest(state: State) -> str | None:
    """Return a hash of the state's content, or `None` if some of that content cannot be seen."""
    if state.is_opaque or state.tensors or not state.is_complete:
        return None
    return hashlib.sha256(text_of(state.atoms).encode(errors="backslashreplace")).hexdigest()


def text_of(key: object) -> str:
    """Write a key out without the addresses and identities that differ between processes."""
    if type(key) in (tuple, list):
        return f"({','.join(map(text_of, key))})"  # type: ignore[call-overload]
    if type(key) is frozenset:
        return f"{{{','.join(sorted(map(text_of, key)))}}}"
    if isinstance(key, Identity):
        value = key.get()
        return kinds.import_name(value) or getattr(
            value if isinstance(value, type) else type(value), "__qualname__", ""
        )
    if isinstance(key, Address):
        return ""
    if isinstance(key, CodeType):
        return _text_of_code(key)
    return hex(key) if type(key) is int else repr(key)


def _text_of_code(code: CodeType) -> str:
    variables = code.co_varnames, code.co_freevars, code.co_argcount, code.co_kwonlyargcount
    return text_of((code.co_code, getattr(code, "co_exceptiontable", b""), code.co_names, code.co_consts, variables))


def _definitions(kind: type) -> Iterator[tuple[str, object]]:
    """Yield what a class statement defined, without what Python, `dataclasses`, `enum` and `abc` have added."""
    for name, value in list(vars(kind).items()):
        is_code = isinstance(value, FunctionType) or type(value) in _WRAPPERS
        mark = "_" if issubclass(kind, enum.Enum) else "__"
        is_added = name == "_abc_impl" or (name.startswith(mark) and name.endswith(mark))
        is_field = hasattr(type(value), "__get__") and kinds.is_fixed(type(value).__module__)
        if is_code or not (is_added or is_field):
            yield name, value
