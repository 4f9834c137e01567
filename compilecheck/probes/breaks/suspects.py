"""Looks cheaply at what a statement is about to call, to decide whether it is worth tracing."""

import ast
import inspect
import sys
import types
from typing import Any

from ..target.source import Statement

_UNRESOLVED = object()
_CONTAINERS = (dict, list, tuple)
_MIXED_MODULES = ("builtins", "os", "posix", "nt", "sys")
"""Their functions have little in common, so each is a suspect of its own."""


def suspects(statement: Statement, frame: types.FrameType) -> set[str]:
    """Return the standard-library modules and native code that the statement uses, without running any of it."""
    expressions = [node.func for node in statement.header if isinstance(node, ast.Call)]
    expressions += [node.context_expr for node in statement.header if isinstance(node, ast.withitem)]
    if not expressions:
        return set()
    scopes = (frame.f_locals, frame.f_globals, frame.f_builtins)
    return {name for expression in expressions if (name := _suspect(_resolve(expression, scopes)))}


def _resolve(node: ast.expr, scopes: tuple[Any, ...]) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return next((scope[node.id] for scope in scopes if node.id in scope), _UNRESOLVED)
    if isinstance(node, ast.Attribute) and (owner := _resolve(node.value, scopes)) is not _UNRESOLVED:
        found = inspect.getattr_static(owner, node.attr, _UNRESOLVED)
        return (
            found.__get__(owner) if type(found) is types.MemberDescriptorType and hasattr(owner, node.attr) else found
        )
    if isinstance(node, ast.Subscript):
        container, key = _resolve(node.value, scopes), _resolve(node.slice, scopes)
        if type(container) in _CONTAINERS and type(key) in (int, str):
            try:
                return container[key]
            except (LookupError, TypeError):
                pass
    return _UNRESOLVED


def _suspect(value: Any) -> str | None:
    kind = type(value)
    if value is _UNRESOLVED or kind in (property, staticmethod, classmethod):
        return None
    if kind is types.MethodType:
        return _suspect(value.__func__)
    if kind is types.MethodDescriptorType:
        module, name, native = value.__objclass__.__module__, value.__objclass__.__name__, True
    elif kind in (types.FunctionType, types.BuiltinFunctionType) or issubclass(kind, type):
        native = kind is types.BuiltinFunctionType or (issubclass(kind, type) and not _is_python(value, "__init__"))
        module, name = value.__module__, value.__name__
    else:
        module, name, native = kind.__module__, kind.__name__, not _is_python(kind, "__call__")
    package = str(module).partition(".")[0]
    if package in _MIXED_MODULES:
        return f"{package}.{name}"
    return package if package != "torch" and (native or package in sys.stdlib_module_names) else None


def _is_python(kind: type, method: str) -> bool:
    return isinstance(inspect.getattr_static(kind, method, None), types.FunctionType)
