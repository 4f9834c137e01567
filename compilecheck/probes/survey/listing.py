"""Imports each module of a package, and lists the code in it that may be a kernel."""

import ast
import functools
import importlib
import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from ..._torch import custom_ops
from ...model.audit import KernelKind
from ...model.events import Defined, Emit, NotImported
from ...model.recorded import belongs_to
from ..target import source
from ..target.exercise import summary
from ..trials import Trial
from . import definitions


def listings(package: ModuleType, emit: Emit) -> Iterator[Trial]:
    failed: list[str] = []
    for name in _modules_of(package):
        yield Trial(functools.partial(_list_module, package.__name__, name, failed, emit), name)
    yield Trial(functools.partial(_list_ops, package.__name__, emit), "its ops")


def _modules_of(package: ModuleType) -> list[str]:
    names = {package.__name__}
    for folder in getattr(package, "__path__", ()):
        for file in Path(folder).rglob("*.py"):
            parts = file.relative_to(folder).with_suffix("").parts
            if all(part.isidentifier() for part in parts):
                names.add(".".join((package.__name__, *parts)).removesuffix(".__init__"))
    return sorted(name for name in names if belongs_to(package.__name__, name))


def _list_module(package: str, name: str, failed: list[str], emit: Emit) -> None:
    if name.startswith(tuple(f"{parent}." for parent in failed)):
        return
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:  # the package's code may raise anything
        failed.append(name)
        emit(NotImported(name, summary(error)))
        return
    handed_over = _names_handed_over(module)
    for holder, key, function in definitions.functions_in(package, module):
        if function.__module__ == name and (body := definitions.body_of(function)):
            launches = definitions.launches(package, body) and not (holder is module and key in handed_over)
            uses = _targets_used_by(package, holder, body)
            if launches or uses:
                emit(Defined(definitions.target_of(holder, key, function), None, launches, uses))
    for value in list(vars(module).values()):
        if definitions.is_autograd_function(value) and value.__module__ == name and _has_own_forward(package, value):
            passes = (getattr(value, key) for key in vars(value) if not key.startswith("_"))
            uses = _targets_used_by(package, value, *filter(None, map(definitions.body_of, passes)))
            emit(Defined(definitions.function_kernel(value).target, KernelKind.AUTOGRAD_FUNCTION, True, uses))


def _has_own_forward(package: str, kind: Any) -> bool:
    return belongs_to(package, getattr(kind.forward, "__module__", None))


def _list_ops(package: str, emit: Emit) -> None:
    for name in dict.fromkeys(op.partition(".")[0] for op in custom_ops.foreign_ops()):
        if definitions.owns_op(package, name):
            parts = custom_ops.body_of(name), custom_ops.registered_backward(name)
            uses = _targets_used_by(package, None, *filter(None, map(definitions.body_of, parts)))
            emit(Defined(definitions.op_kernel(package, name).target, KernelKind.OP, True, uses))


def _targets_used_by(package: str, holder: object, *functions: FunctionType) -> tuple[str, ...]:
    targets = []
    for function in functions:
        for value in definitions.used_by(function):
            named = value if definitions.is_autograd_function(value) else definitions.body_of(value)
            if named and belongs_to(package, named.__module__):
                targets.append(f"{named.__module__}:{named.__qualname__}")
            elif (op := custom_ops.name_of(value)) and definitions.owns_op(package, op):
                targets.append(definitions.op_kernel(package, op).target)
        if inspect.isclass(holder):
            methods = definitions.names_in(function.__code__) & vars(holder).keys()
            targets += (f"{holder.__module__}:{holder.__qualname__}.{method}" for method in methods)
    return tuple(sorted(set(targets)))


def _names_handed_over(module: ModuleType) -> set[str]:
    """Return the functions that the module puts in a table or registers for an op. Their calls pass no wrapper."""
    file = getattr(module, "__file__", None) or ""
    tree = ast.parse("".join(source.lines_in(file))) if file.endswith(".py") and os.path.isfile(file) else ast.parse("")
    names: set[str] = set()
    for statement in tree.body:
        if isinstance(statement, ast.FunctionDef):
            decorators = " ".join(map(ast.unparse, statement.decorator_list))
            names.update([statement.name] * ("impl" in decorators or "register" in decorators))
        elif not isinstance(statement, ast.ClassDef):
            nodes = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            names.update(node.id for node in nodes if isinstance(node.ctx, ast.Load))
    return names
