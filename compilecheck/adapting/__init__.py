"""`adapt`: makes the code of a package compile, with no edit to it. It loads no Dynamo until the program does."""

import functools
import inspect
import sys
from types import CodeType, ModuleType
from typing import Any, TypeVar

import torch

from .._torch.dynamo_import import when_dynamo_loads
from .._torch.version import require_supported
from ..model.errors import UsageError
from ..model.report import Adapted
from ..model.targets import importable_package

T = TypeVar("T")

_packages: set[str] = set()
_objects: dict[int, object] = {}


def adapt(what: T) -> T:
    """Make a package, an `autograd.Function` or a function compile with `fullgraph=True`, forward and backward.

    A package is given by its import name or as a module. Whatever Dynamo can trace is traced, and each call that it
    cannot becomes one op with the code's own gradient. Uncompiled calls are left as they are. This returns `what`, so
    it is also a decorator.
    """
    require_supported()
    if isinstance(what, str | ModuleType):
        _packages.add(importable_package(what if isinstance(what, str) else what.__name__))
    else:
        _objects.update((id(part), part) for part in _parts_of(what))
    _install_once()
    return what


def covers(thing: object) -> bool:
    """Return whether a function, a Function, a module or a code object has been adapted."""
    if id(thing) in _objects:
        return True
    if isinstance(thing, CodeType) or not _packages:
        return False
    owner = getattr(thing, "forward", None) if isinstance(thing, type) else None
    names = (
        getattr(part, "__name__" if isinstance(part, ModuleType) else "__module__", None) for part in (thing, owner)
    )
    return any(f"{name}.".startswith(f"{package}.") for name in names for package in _packages)


def adapt_by_name(package: str) -> None:
    """Adapt a package that the program may not have put on its path yet."""
    require_supported()
    _packages.add(package)
    _install_once()


def packages() -> list[str]:
    return sorted(_packages)


def take_called() -> list[Adapted]:
    """Return the kernels that compiled code has called since the last time."""
    ops: Any = sys.modules.get(f"{__name__.partition('.')[0]}._torch.adapting.ops")
    keys = list(ops.CALLED) if ops else []
    for key in keys:
        del ops.CALLED[key]
    return list(dict.fromkeys(ops.KERNELS[key].summary for key in keys))


def _parts_of(what: Any) -> list[object]:
    """Return the objects by which Dynamo may come to call it."""
    owner = getattr(what, "__self__", what)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        passes = (inspect.unwrap(getattr(owner, name)) for name in ("forward", "setup_context", "backward"))
        return [owner, *(function.__code__ for function in passes if not function.__module__.startswith("torch."))]
    function = getattr(what, "__func__", what)
    if not (inspect.isfunction(function) or inspect.isbuiltin(function)):
        kind = type(what).__name__
        raise UsageError(f"adapt takes a package, an autograd.Function or a function, and got a value of type {kind}.")
    inner = inspect.unwrap(function)
    return [function, inner, *([inner.__code__] if inspect.isfunction(inner) else [])]


@functools.cache
def _install_once() -> None:
    when_dynamo_loads(_install)


def _install() -> None:
    try:
        from .._torch.adapting import hooks
        from .adapter import Adapter

        hooks.install(Adapter(covers))
        hooks.pass_floats_as_triton_does(covers, lambda: (packages(), bool(_objects)))
    except (AttributeError, ImportError) as error:
        raise UsageError(f"adapt does not work with torch {torch.__version__}: {error}") from error
