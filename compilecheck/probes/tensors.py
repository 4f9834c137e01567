"""Finding, copying and restoring the tensors that a call can touch."""

import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

_DEEPEST_OBJECT = 4
_MOST_OBJECTS = 50_000


def leaves(value: object, label: str) -> Iterator[tuple[str, Any]]:
    """What nested containers and dataclasses hold, each with the expression that reaches it."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{label}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from leaves(item, f"{label}[{index}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name, None), f"{label}.{field.name}")
    else:
        yield label, value


def holds_tensors(value: object, depth: int = 2) -> bool:
    if isinstance(value, torch.Tensor):
        return True
    if depth == 0 or not isinstance(value, list | tuple | dict):
        return False
    items = list(value.values()) if isinstance(value, dict) else value
    return any(holds_tensors(item, depth - 1) for item in items[:16])


def map_tensors(convert: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """A copy of the containers with each tensor converted. A tensor that occurs twice stays one."""
    converted: dict[int, torch.Tensor] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            if id(item) not in converted:
                converted[id(item)] = convert(item)
            return converted[id(item)]
        if type(item) in (list, tuple):
            return type(item)(map(visit, item))
        if isinstance(item, tuple) and hasattr(item, "_make"):
            return item._make(map(visit, item))
        if isinstance(item, dict):
            twin = copy.copy(item)
            for key, entry in item.items():
                twin[key] = visit(entry)
            return twin
        if dataclasses.is_dataclass(item) and not isinstance(item, type | torch.nn.Module):
            fields = {field.name: getattr(item, field.name, None) for field in dataclasses.fields(item)}
            if holds_tensors(fields, depth=3):
                item = copy.copy(item)
                for name, entry in fields.items():
                    object.__setattr__(item, name, visit(entry))
        return item

    return visit(value)


def copied(value: Any) -> Any:
    """Fresh tensors with the same values, strides, sharing of memory and need for gradients."""
    storages: dict[int, Any] = {}

    def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
        detached = tensor.detach()
        twin = copy.deepcopy(detached, storages)
        if isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(twin, tensor.requires_grad)
        twin.requires_grad_(tensor.requires_grad)
        # Marks such as `mark_dynamic`'s are attributes of the tensor.
        vars(twin).update({name: mark for name, mark in vars(tensor).items() if name not in vars(twin)})
        return twin if tensor.is_leaf else _as_intermediate(twin)

    return map_tensors(copy_tensor, value)


def _as_intermediate(leaf: torch.Tensor) -> torch.Tensor:
    """Only a tensor that is no leaf may be written in place while it needs gradients."""
    with torch.enable_grad():
        return leaf.clone()


def reachable(
    root: object, label: str, is_ours: Callable[[types.FunctionType], bool]
) -> dict[str, torch.Tensor]:
    """Tensors that a callable keeps: parameters, buffers, attributes, closures and globals."""
    found: dict[str, torch.Tensor] = {}
    seen: set[int] = set()
    pending = [(root, label, 0)]
    for value, name, depth in pending:  # grows as it goes
        if id(value) in seen or len(seen) > _MOST_OBJECTS:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            found.setdefault(name, value)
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


_MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module()))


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
        return closure + [
            (variable, value.__globals__[variable]) for variable in used if variable in value.__globals__
        ]
    if isinstance(value, type | types.ModuleType) or type(value).__dictoffset__ == 0:
        return []
    return [(f"{name}.{key}", item) for key, item in object.__getattribute__(value, "__dict__").items()]


def _is_filled(cell: types.CellType) -> bool:
    try:
        return cell.cell_contents is not None
    except ValueError:
        return False


def same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Equality under which NaN equals itself."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return bool(torch.equal(_bytes_of(first).to(second.device), _bytes_of(second)))


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(
        torch.uint8
    )


def is_plain(tensor: torch.Tensor) -> bool:
    """Dense, with memory of its own that can be read byte by byte."""
    special = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not special
    )


class KeptState:
    """Tensors that outlive a call, with a copy in host memory to put them back from."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.tensors = {name: tensor for name, tensor in tensors.items() if is_plain(tensor)}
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
