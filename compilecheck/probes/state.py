"""The tensors that outlive a call: parameters, buffers, attributes, closures and globals."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .tensors import is_plain, readable, same_bytes

_DEEPEST_OBJECT = 4
_MOST_OBJECTS = 50_000
_MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module()))


def reachable(root: object, label: str, is_ours: Callable[[types.FunctionType], bool]) -> dict[str, torch.Tensor]:
    """By the expression that reaches each. Globals are read only from functions that `is_ours` accepts."""
    found: dict[str, torch.Tensor] = {}
    seen: set[int] = set()
    pending = [(root, label, 0)]
    for value, name, depth in pending:  # grows as it goes
        if id(value) in seen or len(seen) > _MOST_OBJECTS:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            found.setdefault(name, value)
        elif (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray) and value.flags.writeable:
            with contextlib.suppress(TypeError, ValueError):  # torch lacks its dtype, or negative strides
                found.setdefault(name, torch.from_numpy(value))
        elif isinstance(value, torch.nn.Module):
            pending += [(item, part, depth) for part, item in _module_parts(value, name)]
        elif depth < _DEEPEST_OBJECT:
            pending += [(item, part, depth + 1) for part, item in _parts(value, name, is_ours)]
    return found


def _module_parts(module: torch.nn.Module, name: str) -> Iterator[tuple[str, object]]:
    named = (
        module.named_parameters(recurse=False),
        module.named_buffers(recurse=False),
        module.named_children(),
    )
    attributes = ((key, item) for key, item in vars(module).items() if key not in _MODULE_BOOKKEEPING)
    for group in (*named, attributes):
        yield from ((f"{name}.{key}", item) for key, item in group)
    yield name, type(module).forward


def _parts(value: Any, name: str, is_ours: Callable[[types.FunctionType], bool]) -> list[tuple[str, object]]:
    if type(value) in (list, tuple):
        return [(f"{name}[{index}]", item) for index, item in enumerate(value[:1000])]
    if isinstance(value, dict):
        return [(f"{name}[{key!r}]", item) for key, item in list(value.items())[:1000]]
    if isinstance(value, types.MethodType):
        return [("self", value.__self__), (name, value.__func__)]
    if isinstance(value, functools.partial):
        return [(name, value.func), (f"{name}.args", value.args), *value.keywords.items()]
    if isinstance(value, types.FunctionType):
        code = value.__code__
        cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
        closure = [(variable, cell.cell_contents) for variable, cell in cells if _is_filled(cell)]
        used = code.co_names if is_ours(value) else ()
        return closure + [(variable, value.__globals__[variable]) for variable in used if variable in value.__globals__]
    if isinstance(value, type | types.ModuleType) or type(value).__dictoffset__ == 0:
        return []
    return [(f"{name}.{key}", item) for key, item in object.__getattribute__(value, "__dict__").items()]


def _is_filled(cell: types.CellType) -> bool:
    try:
        return cell.cell_contents is not None
    except ValueError:
        return False


class KeptState:
    """Tensors that outlive a call, with a copy in host memory to put them back from."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.tensors = {name: readable(tensor) for name, tensor in tensors.items() if is_plain(tensor)}
        self.originals = {name: tensor.detach().to("cpu", copy=True) for name, tensor in self.tensors.items()}

    def changed(self) -> list[str]:
        return [name for name, tensor in self.tensors.items() if not same_bytes(self.originals[name], tensor)]

    def restore(self) -> None:
        for name in self.changed():
            tensor, original = self.tensors[name], self.originals[name]
            if (tensor.shape, tensor.dtype) != (original.shape, original.dtype):
                tensor.data = original.to(tensor.device, copy=True)
            elif 0 not in tensor.stride():  # an expanded view cannot be written through
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(original)
