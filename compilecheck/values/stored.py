"""Writes nested values to a zip file as JSON and raw bytes, and reads them back without running anything in it."""

import collections
import ctypes
import enum
import inspect
import json
import sys
import zipfile
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from .classes import KEPT, has_native_state, looks_like_address, slot_names
from .copying import as_result
from .tensors import is_array, is_plain
from .walk import MOST_PARTS

_SEQUENCES: dict[str, Any] = {
    "list": list, "tuple": tuple, "size": torch.Size, "set": set, "frozenset": frozenset,
}  # fmt: skip
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": collections.OrderedDict}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)

Find = Callable[[str], Any]
"""Returns the class or the function for `module:name`, and raises `LookupError` if a file may not name it."""


class NotSaved(Exception):
    """The value cannot be written down. The message says why."""


class TooLarge(NotSaved):
    pass


def content_of(storage: torch.UntypedStorage) -> Any:
    """Return a buffer with the storage's bytes, which on the CPU is no copy."""
    on_host = storage.cpu()
    buffer: Any = (ctypes.c_ubyte * on_host.nbytes()).from_address(on_host.data_ptr() or 1)
    buffer.owner = on_host
    return buffer


class Writer:
    """Keeps each tensor's strides, offset and need for gradients, and which values share memory or are one object."""

    def __init__(self, archive: zipfile.ZipFile, find: Find, most_bytes: int) -> None:
        self._archive, self._find, self._bytes_left = archive, find, most_bytes
        self._storages: dict[object, tuple[str, torch.UntypedStorage]] = {}
        self._objects: dict[int, tuple[int, object]] = {}
        self.tensors: list[torch.Tensor] = []
        """These are the tensors of the last value, in the order in which a `Reader` makes them."""

    def write(self, name: str, value: object) -> None:
        self._storages, self._objects, self.tensors = {}, {}, []
        try:
            text = json.dumps(self._encoded(value))
        except RecursionError:
            raise NotSaved("a value is nested too deeply") from None
        self._bytes_left -= len(text) + sum(storage.nbytes() for _, storage in self._storages.values())
        if self._bytes_left < 0:
            raise TooLarge("its tensors are too large for --max-disk")
        self._archive.writestr(name, text)
        for number, storage in self._storages.values():
            with self._archive.open(f"{name}.{number}", "w", force_zip64=True) as member:
                member.write(content_of(storage))
        self._storages, self._objects = {}, {}

    def _encoded(self, value: Any) -> Any:
        kind = type(value)
        if looks_like_address(value):
            raise NotSaved("an integer among its arguments may be an address")
        if value is None or kind in (bool, int, float, str):
            return value
        if isinstance(value, _CONSTANTS):
            return ["torch", str(value).removeprefix("torch.")]
        if kind is torch.device:
            return ["device", value.type]
        if kind in (complex, bytes):
            return [kind.__name__, value.hex() if kind is bytes else repr(value)]
        if kind in (slice, range):
            return [kind.__name__, *map(self._encoded, (value.start, value.stop, value.step))]
        if isinstance(value, enum.Enum):
            return ["member", self._name_of(kind), value.name]
        if inspect.isclass(value) or inspect.isfunction(value) or inspect.isbuiltin(value):
            return ["name", self._name_of(value)]
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return ["namedtuple", self._name_of(kind), *map(self._encoded, value)]
        if kind in (tuple, torch.Size, set, frozenset):
            return [_TAGS[kind], *map(self._encoded, value)]
        if id(value) in self._objects:
            return ["same", self._objects[id(value)][0]]
        if len(self._objects) > MOST_PARTS:
            raise TooLarge("its arguments have too many parts")
        self._objects[id(value)] = len(self._objects), value
        return self._mutable(value)

    def _mutable(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return ["tensor", self._layout(value), self._pairs(vars(value))]
        if is_array(value):
            copy = torch.from_numpy(sys.modules["numpy"].array(value))
            return ["array" if kind.__name__ == "ndarray" else "number", self._layout(copy)]
        if kind is torch.Generator:
            return ["generator", value.device.type, value.get_state().tolist()]
        if kind is list:
            return ["list", *map(self._encoded, value)]
        if kind in (dict, collections.OrderedDict):
            return [_TAGS[kind], self._pairs(value)]
        if kind is not SimpleNamespace and has_native_state(kind):
            raise NotSaved(f"it takes a `{kind.__name__}`")
        slots = {name: getattr(value, name) for name in slot_names(kind) if hasattr(value, name)}
        attributes = {name: part for name, part in getattr(value, "__dict__", {}).items() if name != KEPT}
        return ["object", self._name_of(kind), self._pairs(attributes), self._pairs(slots)]

    def _pairs(self, mapping: dict[Any, Any]) -> list[Any]:
        return [[self._encoded(key), self._encoded(part)] for key, part in mapping.items()]

    def _layout(self, tensor: torch.Tensor) -> dict[str, Any]:
        if not is_plain(tensor) or tensor.is_conj() or tensor.is_neg():
            raise NotSaved("it takes a sparse, nested, quantized, meta, conjugated or subclassed tensor")
        storage = tensor.untyped_storage()
        key = storage.device, storage.data_ptr(), storage.nbytes()
        return {
            "storage": self._storages.setdefault(key, (str(len(self._storages)), storage))[0],
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "device": tensor.device.type,
            "shape": list(tensor.shape),
            "strides": list(tensor.stride()),
            "offset": tensor.storage_offset(),
            "requires_grad": tensor.requires_grad,
            "is_parameter": isinstance(tensor, torch.nn.Parameter),
            "is_leaf": tensor.is_leaf,
        }

    def _name_of(self, named: Any) -> str:
        name = f"{named.__module__}:{named.__name__ if inspect.isbuiltin(named) else named.__qualname__}"
        try:
            if inspect.unwrap(self._find(name)) is inspect.unwrap(named):
                return name
        except LookupError:
            pass
        raise NotSaved(f"it takes `{named.__name__}`, which the package does not define at the top level of a module")


class Reader:
    """A damaged file makes it raise `ValueError`, `LookupError`, `TypeError` or torch's `RuntimeError`."""

    def __init__(self, archive: zipfile.ZipFile, find: Find, place: Callable[[str], str]) -> None:
        """`place` returns the device for a tensor that was recorded on a device of the given type."""
        self._archive, self._find, self._place = archive, find, place
        self._name, self._storages, self._objects = "", dict[str, torch.UntypedStorage](), list[Any]()
        self.tensors: list[torch.Tensor] = []

    def read(self, name: str) -> Any:
        self._name, self._storages, self._objects, self.tensors = name, {}, [], []
        return self._decoded(json.loads(self._archive.read(name)))

    def _decoded(self, data: Any) -> Any:
        match data:
            case None | int() | float() | str():
                return data
            case ["torch", str(name)] if isinstance(vars(torch)[name], _CONSTANTS):
                return vars(torch)[name]
            case ["device", str(kind)]:
                return torch.empty(0, device=self._place(kind)).device
            case ["complex", str(text)]:
                return complex(text)
            case ["bytes", str(text)]:
                return bytes.fromhex(text)
            case ["slice" | "range" as tag, *parts]:
                return (slice if tag == "slice" else range)(*map(self._decoded, parts))
            case ["member", str(name), str(member)]:
                return self._find(name)[member]
            case ["name", str(name)]:
                return self._find(name)
            case ["namedtuple", str(name), *parts]:
                return tuple.__new__(self._find(name), map(self._decoded, parts))
            case ["tuple" | "size" | "set" | "frozenset" as tag, *parts]:
                return _SEQUENCES[tag](map(self._decoded, parts))
            case ["same", int(number)]:
                return self._objects[number]
        return self._mutable(data)

    def _mutable(self, data: Any) -> Any:
        match data:
            case ["tensor", dict(layout), list(attributes)]:
                self.tensors.append(made := self._noted(self._tensor(layout)))
                vars(made).update(self._pairs(attributes))
            case ["array" | "number" as tag, dict(layout)]:
                array = self._tensor(layout).numpy()
                made = self._noted(array if tag == "array" else array[()])
            case ["generator", str(kind), list(state)]:
                made = self._noted(torch.Generator(kind))
                made.set_state(torch.tensor(state, dtype=torch.uint8))
            case ["list", *parts]:
                (made := self._noted([])).extend(map(self._decoded, parts))
            case ["dict" | "ordered" as tag, list(pairs)]:
                (made := self._noted(_MAPPINGS[tag]())).update(self._pairs(pairs))
            case ["object", str(name), list(attributes), list(slots)]:
                kind = self._find(name)
                made = self._noted(SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind))
                if attributes:
                    vars(made).update(self._pairs(attributes))
                for slot, part in self._pairs(slots):
                    object.__setattr__(made, slot, part)
            case _:
                raise ValueError("it holds a value of an unknown kind")
        return made

    def _noted(self, value: Any) -> Any:
        self._objects.append(value)
        return value

    def _pairs(self, pairs: list[Any]) -> list[tuple[Any, Any]]:
        return [(self._decoded(key), self._decoded(part)) for key, part in pairs]

    def _tensor(self, layout: dict[str, Any]) -> torch.Tensor:
        dtype, device = self._decoded(["torch", layout["dtype"]]), self._place(layout["device"])
        if (number := layout["storage"]) not in self._storages:
            content = bytearray(self._archive.read(f"{self._name}.{number}"))
            raw = torch.frombuffer(content, dtype=torch.uint8) if content else torch.empty(0, dtype=torch.uint8)
            self._storages[number] = raw.to(device, copy=True).untyped_storage()
        storage = self._storages[number]
        whole = torch.empty(0, dtype=dtype, device=device).set_(storage, 0, (storage.nbytes() // dtype.itemsize,))
        tensor = whole.as_strided(layout["shape"], layout["strides"], layout["offset"]).detach()
        if layout["is_parameter"]:
            return torch.nn.Parameter(tensor, layout["requires_grad"])
        if layout["is_leaf"]:
            return tensor.requires_grad_(layout["requires_grad"])
        with torch.enable_grad():
            return as_result(tensor.requires_grad_())
