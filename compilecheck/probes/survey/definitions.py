"""Reads from a package's modules which functions and ops they define, and which of those may reach a kernel."""

import ctypes
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from ..._torch import custom_ops
from ...model.audit import KernelKind
from ...model.recorded import Kernel, belongs_to
from ..launches import GIVE_MEMORY_AWAY, KNOW_NO_TENSORS

_LEAD_TO_KERNELS = GIVE_MEMORY_AWAY | {"apply", "ops", "cpp_extension", "load_inline", "ctypes"}
_ALWAYS_CALLED_LATER = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def is_autograd_function(value: object) -> bool:
    return issubclass(type(value), type) and torch.autograd.Function in value.__mro__  # type: ignore[attr-defined]


def function_kernel(kind: type) -> Kernel:
    return Kernel(f"{kind.__module__}:{kind.__qualname__}", KernelKind.AUTOGRAD_FUNCTION, kind.__qualname__)


def op_kernel(package: str, name: str) -> Kernel:
    """Return the op, under the name that a module binds it to if there is one."""
    body = custom_ops.body_of(name)
    module = sys.modules.get(getattr(body, "__module__", ""))
    bound = (key for key, value in vars(module).items() if custom_ops.name_of(value) == name) if module else ()
    target = next((f"{body.__module__}:{key}" for key in bound), f"{package}:{name.partition('::')[2]}")
    return Kernel(target, KernelKind.OP, name)


def owns_op(package: str, name: str) -> bool | None:
    """Return whether it is a kernel that the package has registered, or `None` if torch has not recorded who did."""
    if not (custom_ops.is_foreign(name) and custom_ops.takes_tensors(name)):
        return False
    if body := custom_ops.body_of(name):
        return belongs_to(package, body.__module__)
    folders = tuple(getattr(sys.modules.get(package), "__path__", ()))
    is_named_after_it = package.partition(".")[0].strip("_").lower() in name.partition("::")[0].lower()
    return is_named_after_it or (custom_ops.file_of(name) or "").startswith(folders) or None


def functions_in(package: str, module: ModuleType) -> Iterator[tuple[Any, str, FunctionType]]:
    """Yield the package's functions and methods, each with the module or class that holds it and its name there."""
    for name, value in list(vars(module).items()):
        if type(value) is FunctionType and belongs_to(package, value.__module__) and _runs_when_called(value):
            yield module, name, value
        elif issubclass(type(value), type) and value.__module__ == module.__name__ and not is_autograd_function(value):
            for key, member in list(vars(value).items()):
                function = member.__func__ if type(member) is staticmethod else member
                is_special = key.startswith("__") and key != "__call__"
                if type(function) is FunctionType and not is_special and _runs_when_called(function):
                    yield value, key, function


def target_of(holder: Any, name: str, function: FunctionType) -> str:
    if isinstance(holder, type):
        return f"{holder.__module__}:{holder.__qualname__}.{name}"
    at_home = getattr(sys.modules.get(function.__module__), "__dict__", {}).get(function.__name__)
    is_at_home = type(at_home) is FunctionType and inspect.unwrap(at_home) is inspect.unwrap(function)
    return f"{function.__module__}:{function.__name__}" if is_at_home else f"{holder.__name__}:{name}"


def _runs_when_called(function: FunctionType) -> bool:
    body = body_of(function)
    return body is not None and not body.__code__.co_flags & _ALWAYS_CALLED_LATER


def body_of(value: object) -> FunctionType | None:
    """Return the function under a decorator. Other objects are left alone, since reading an attribute may run code."""
    while type(value) is FunctionType or type(value).__module__ == "functools":
        if "__wrapped__" not in getattr(value, "__dict__", ()):
            break
        value = vars(value)["__wrapped__"]
    return value if type(value) is FunctionType else None


def names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if type(inner) is CodeType))


def used_by(function: FunctionType) -> list[Any]:
    """Return the globals that the function names, and the attributes of modules among them that it names."""
    names = names_in(function.__code__)
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    seen = set()
    for value in used:  # it grows as it goes
        if issubclass(type(value), ModuleType) and id(value) not in seen and not _knows_no_kernels(value.__name__):
            seen.add(id(value))
            used += (vars(value)[name] for name in names if name in vars(value))
    return used


def launches(package: str, function: FunctionType) -> bool:
    """Return whether the function's own code hands memory to Triton or native code."""
    if names_in(function.__code__) & GIVE_MEMORY_AWAY:
        return True
    return "torch" in function.__globals__ and any(_is_native(package, value) for value in used_by(function))


def _is_native(package: str, value: object) -> bool:
    kind = type(value)
    if inspect.isbuiltin(value):
        return not _knows_no_kernels(value.__module__)
    if issubclass(kind, type | ModuleType) or not (callable(value) or hasattr(kind, "__getitem__")):
        return False
    bases = [base.__module__ for base in kind.__mro__]
    is_foreign = any(not (_knows_no_kernels(module) or belongs_to(package, module)) for module in bases)
    return is_foreign or "ctypes" in bases or issubclass(kind, ctypes.CDLL)


def may_reach_kernel(package: str, function: FunctionType) -> bool:
    """Return false for a function that only computes, since a kernel compiler may read the bytecode of such a one."""
    pending = [body_of(function)]
    for body in pending:  # it grows as it goes
        assert body
        names, used = names_in(body.__code__), used_by(body)
        if names & _LEAD_TO_KERNELS or any(name.partition(".")[0] == package for name in names):
            return True
        for value in used:
            inner = body_of(value)
            if inner and belongs_to(package, inner.__module__):
                pending += [inner] * (inner not in pending)
            elif _is_native(package, value) or _may_be_kernel(value):
                return True
    return False


def _may_be_kernel(value: Any) -> bool:
    if issubclass(type(value), ModuleType):
        return not _knows_no_kernels(value.__name__)
    if issubclass(type(value), type) or type(value) is FunctionType:
        return not _knows_no_kernels(value.__module__)
    return callable(value) and not inspect.isbuiltin(value) and type(value).__module__ != "numpy"


def _knows_no_kernels(module: object) -> bool:
    return str(module).partition(".")[0] in KNOW_NO_TENSORS
