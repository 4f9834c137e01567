"""Looks up the classes and functions that a recorded call names. A file can name none but the package's and torch's."""

import functools
import importlib
import inspect
import operator
import sys
from types import SimpleNamespace
from typing import Any

import torch

from ..._torch import custom_ops
from ...model.recorded import OPS, belongs_to
from ...values.stored import Find
from .definitions import is_autograd_function

_OF_TORCH = ("torch.nn.modules.", "torch.nn.functional.", "torch._C._nn.")
"""These hold torch's layers and activations, none of which touches a file or runs other code."""
_ALLOWED = {"types:SimpleNamespace": SimpleNamespace}


def finder(package: str) -> Find:
    return functools.partial(find, package)


def find_function(package: str, name: str) -> Any:
    """Return the function, the `autograd.Function` or the op that was called."""
    module, _, attributes = name.partition(":")
    if name.startswith(OPS) or belongs_to(package, module):
        try:
            op = operator.attrgetter(attributes)(importlib.import_module(module))
        except AttributeError:
            raise LookupError(f"there is no `{name}`") from None
        if (known_as := custom_ops.name_of(op)) and custom_ops.is_foreign(known_as):
            return op
    found = find(package, name)
    if not (inspect.isfunction(found) or is_autograd_function(found)):
        raise LookupError(f"`{name}` is no function")
    return found


def find(package: str, name: str) -> Any:
    """Return what `module:name` names, or raise `LookupError`."""
    if name in _ALLOWED:
        return _ALLOWED[name]
    module, _, attributes = name.partition(":")
    if module == "torch" and inspect.isbuiltin(vars(torch).get(attributes)) and attributes in vars(torch.nn.functional):
        return vars(torch)[attributes]  # such as `torch.relu`
    if not _may_name(package, module):
        raise LookupError(f"`{name}` is not part of `{package}`")
    value: Any = sys.modules.get(module) or importlib.import_module(module)
    for attribute in attributes.split("."):
        value = inspect.getattr_static(value, attribute, None)
        value = value.__func__ if isinstance(value, staticmethod) else value
    if value is None:
        raise LookupError(f"`{module}` has no `{attributes}`")
    if not _may_name(package, getattr(value, "__module__", None)):  # it may be something that the module imports
        raise LookupError(f"`{name}` is not part of `{package}`")
    return value


def _may_name(package: str, module: object) -> bool:
    return belongs_to(package, module) or (f"{module}.".startswith(_OF_TORCH) and module in sys.modules)
