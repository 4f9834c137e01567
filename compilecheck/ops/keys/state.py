"""Takes a snapshot of what code can read from a value."""

import collections
import copyreg
import enum
import functools
import hashlib
import itertools
import operator
import random
import threading
import weakref
from collections.abc import Collection, Hashable, Iterable, Iterator
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, TypeVar

import torch

from ..._torch.wrapping.trace import Place, version_of
from ...model.log import log_error
from ...values.classes import LITERALS, has_native_state, is_standard
from . import kinds
from .kinds import MISSING, Address, Identity
from .uses import WHOLE, Use, Uses, uses_in, uses_of_parameter

MOST_PARTS = 100_000
_BYTES_PER_PART = 1024
_METADATA = frozenset({
    "device", "dim", "dtype", "element_size", "is_contiguous", "is_cpu", "is_cuda", "is_floating_point", "layout",
    "ndim", "numel", "requires_grad", "shape", "size", "stride",
})  # fmt: skip
_MUTATORS = frozenset({
    "add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "remove", "reverse",
    "setdefault", "sort", "update",
})  # fmt: skip
_CONTAINERS = (list, dict, set, collections.deque)
_NAMESPACES = (type, ModuleType, FunctionType, threading.local)
_OPS_PACKAGE = __name__.rsplit(".", 2)[0]
_TUPLE_FIELD = type(vars(Use)["path"])
_Self = TypeVar("_Self", bound="State")


class State:
    """Describes values as a flat key. Two values look the same to the code that uses them if their keys are equal.

    Containers and objects with an `==` count by content. Other objects count by identity and, with `opens_objects`,
    by their attributes too. The globals that a function reads are no part of it.
    """

    def __init__(self, *, opens_objects: bool = True, opens_tensors: bool = True, most_parts: int = MOST_PARTS) -> None:
        """Start an empty state. Without `opens_tensors`, a tensor counts only by its dtype, device and sizes."""
        self._opens_tensors = opens_tensors
        self._opens_objects, self._most_parts, self._with_cached = opens_objects, most_parts, True
        self.atoms: list[Hashable] = []
        self.assigned: list[Hashable] = []
        """Holds the current values of the attributes that the code assigns."""
        self.objects: list[object] = []
        """These objects count by identity, and no other process could find them by name."""
        self.tensors: list[Any] = []
        self.read: set[Place] = set()
        self.written: set[Place] = set()
        self.is_opaque = False
        """A part has content that cannot be seen from Python."""
        self.size = 0
        self._seen: dict[tuple[int, Uses], int] = {}
        self._parts: list[tuple[Any, Uses]] = []
        """This list also keeps each part alive, so that no other can get its `id`."""

    @classmethod
    def of_copy(cls, value: object, shared: Iterable[object]) -> Hashable:
        """Return a key that changes when code writes to a copy, other than to fill a `cached_property`.

        `shared` are the parts that the copy has in common with the original.
        """
        state = cls(opens_objects=False)
        state._with_cached = False
        state._seen.update({(id(part), WHOLE): -1 for part in shared})
        return state.add(value).key

    @property
    def key(self) -> Hashable:
        return tuple(self.atoms), tuple(self.assigned)

    @property
    def is_complete(self) -> bool:
        return self.size <= self._most_parts

    def parts_by_id(self) -> dict[int, Any]:
        return {id(part): part for part, _ in self._parts}

    def holds(self, value: object) -> bool:
        return (id(value), WHOLE) in self._seen

    def touches(self, places: Collection[Place]) -> list[Place]:
        """Return those of the places that the code may read or write."""
        used = self.read | self.written
        owners = {owner for owner, _ in used}
        return [
            (owner, name)
            for owner, name in places
            if (owner, None) in used or (owner, name) in used or (name is None and owner in owners)
        ]

    def add(self: _Self, value: object, uses: Uses = WHOLE) -> _Self:
        at = len(self._parts)
        self._parts.append((value, uses))
        # Breadth first, so that the limit cuts off only what is far away.
        while at < len(self._parts) and self.is_complete:
            self._visit(*self._parts[at])
            at += 1
        return self

    def _visit(self, value: Any, uses: Uses) -> None:
        self.size += 1
        if type(value) in LITERALS:
            self.atoms.append(kinds.literal_key(value))
            return
        uses = uses if self._opens_objects else WHOLE
        if type(value) is not tuple:  # Python shares equal tuples as it likes
            if (earlier := self._seen.get((id(value), uses))) is not None:
                self.atoms.append(("again", earlier))
                return
            self._seen[id(value), uses] = len(self._seen)
        for use in uses:
            if use.path:
                self._follow(value, use)
            else:
                self._open(value)

    def _push(self, label: Hashable, values: Iterable[object]) -> None:
        before = len(self._parts)
        self._parts.extend([(value, WHOLE) for value in values])
        self.atoms.append((label, len(self._parts) - before))

    def _follow(self, owner: Any, use: Use) -> None:
        """Add what `owner.a.b` depends on, without running any of the program's code."""
        name, rest = use.path[0], (Use(use.path[1:], use.is_write),)
        self.atoms.append(name)
        if use.is_write and len(use.path) == 1:
            self._assign(owner, name, self._stored(owner, name))
            return
        if name == "__class__" and len(use.path) == 1:
            self._class(type(owner))
            return
        is_in_place = isinstance(owner, torch.Tensor) and name.endswith("_") and not name.startswith("_")
        if is_in_place or (name in _MUTATORS and isinstance(owner, _CONTAINERS)):
            self.written.add((id(owner), None))
        if isinstance(owner, torch.Tensor) and name in _METADATA:
            self.atoms.append(_metadata(owner))
            return
        kind = owner if isinstance(owner, type) else type(owner)
        declared, stored = kinds.class_attribute(kind, name), self._stored(owner, name)
        if not _has_plain_lookup(owner):
            self._parts.append((owner, WHOLE))
        elif isinstance(declared, property) and isinstance(declared.fget, FunctionType) and kind is not owner:
            self._call(declared.fget, owner)
        elif stored is not MISSING:
            self._parts.append((stored, rest))
        elif isinstance(declared, classmethod):
            self._call(declared.__func__, kind)
        elif isinstance(declared, FunctionType) and kind is not owner:
            self._call(declared, owner)
        elif isinstance(declared, staticmethod | FunctionType):
            self._method(getattr(declared, "__func__", declared))
        elif declared is not MISSING and not hasattr(type(declared), "__get__"):
            self._parts.append((declared, rest))
        else:  # a descriptor or `__getattr__` could read anything
            self._parts.append((owner, WHOLE))

    def _stored(self, owner: Any, name: str) -> Any:
        """Return the value that the object itself holds under this name."""
        self.read.add((id(owner), name))
        if isinstance(owner, type):
            self.read.update((id(base), name) for base in owner.__mro__)
            return MISSING
        self.read.add((id(type(owner)), name))
        if _is_field(kinds.class_attribute(type(owner), name)):
            return _field(owner, name)
        scopes = [getattr(owner, "__dict__", {})]
        if isinstance(owner, torch.nn.Module):
            scopes += [scopes[0].get(scope, {}) for scope in ("_parameters", "_buffers", "_modules")]
        for scope in scopes:
            if name in scope:
                self.read.add((id(scope), name))
                return scope[name]
        return MISSING

    def _assign(self, owner: object, name: str | None, current: object) -> None:
        self.written.add((id(owner), name))
        held = kinds.literal_key(current) if type(current) in LITERALS else Address(id(current))
        self.assigned.append((Identity(owner) if type(owner).__weakrefoffset__ else Address(id(owner)), held))

    def _call(self, function: object, receiver: object) -> None:
        self._method(function)
        self._parts.append((receiver, uses_of_parameter(without_our_wrapper(function), 0)))

    def _method(self, function: object) -> None:
        self.atoms.append(Identity(function))

    def _class(self, kind: type) -> None:
        self._identity(kind)

    def _open(self, value: Any) -> None:
        """Add all of a value."""
        kind = type(value)
        if kind in (tuple, torch.Size):
            self._push(kind.__name__, value)
        elif kind is slice:
            self._push("slice", (value.start, value.stop, value.step))
        elif isinstance(value, MethodType):
            self._call(value.__func__, value.__self__)
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, enum.Enum):
            self._class(kind)
            self._push("member", [value._value_])
        else:
            self.read.add((id(value), None))
            self._open_object(value, kind)

    def _open_object(self, value: Any, kind: type) -> None:
        if kind is list:
            self._push("list", value)
        elif kind is dict and "__builtins__" in value:  # a module's globals
            self.atoms.append(Address(id(value)))
            self.is_opaque = True
        elif kind in (dict, collections.OrderedDict) and not getattr(value, "__dict__", None):
            self._push(kind.__name__, [part for item in list(value.items()) for part in item])
        elif kind in (set, frozenset):
            self._push(kind.__name__, sorted(value, key=_order))
        elif isinstance(value, torch.Tensor) and not self._opens_tensors:
            self.atoms.append(_metadata(value))
        elif kind in (weakref.ref, MappingProxyType):
            self._identity(value)
            if self._opens_objects:
                self._push("view", [value() if kind is weakref.ref else dict(value)])
        elif isinstance(value, torch.Tensor):
            self.tensors.append(value)
            # An inference tensor has no version, so it never counts as unchanged.
            self.atoms.append((Identity(value), object() if value.is_inference() else version_of(value)))
        elif kinds.is_definition(value):
            self._named(value)
        elif kind is functools.partial:
            self._push("partial", (value.func, value.args, value.keywords, vars(value)))
        elif kind is BuiltinMethodType and value.__self__ is not None:
            self._push(value.__name__, [value.__self__])
        elif kinds.is_plain_dataclass(kind):
            self._attributes(value)
        elif not ((has_native_state(kind) and self._buffer(value)) or self._reduced(value)):
            self._object(value)

    def _named(self, value: Any) -> None:
        """Add a class, a module, a native function or a decorated one, with the data that it holds."""
        self._identity(value)
        if not self._opens_objects:
            return
        if not isinstance(value, type | ModuleType):  # a JIT compiler's function fills its caches as it runs
            self._push("data", [item for item in kinds.own_attributes(value).items() if type(item[1]) in LITERALS])
            return
        for owner in value.__mro__ if isinstance(value, type) else [value]:
            if not kinds.is_fixed(owner.__module__ if isinstance(owner, type) else owner.__name__):
                self.read.add((id(owner if isinstance(owner, type) else vars(owner)), None))
                self._push("data", [item for item in list(vars(owner).items()) if _is_data(*item)])

    def _identity(self, value: object) -> None:
        self.atoms.append(Identity(value))
        if not kinds.import_name(value):
            self.objects.append(value)

    def _function(self, function: FunctionType) -> None:
        """Add a function. A nested one is a new object each time that it is defined, so it counts by its parts."""
        scope = function.__globals__
        if kinds.import_name(function):
            self.atoms.append(Identity(function))
            if not self._opens_objects or kinds.is_fixed(scope.get("__name__")):
                return
        else:
            self.atoms.append((function.__code__, kinds.module_name(scope.get("__name__")), Address(id(scope))))
            self._push("annotations", [function.__annotations__])
            if is_generated(function):  # another scope may get the same address
                self._globals(function)
        self._captured(function)

    def _captured(self, function: FunctionType) -> None:
        self._push("function", (function.__defaults__, function.__kwdefaults__, tuple(vars(function).items())))
        local = uses_in(function.__code__).local
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._variable(cell, None, cell_value(cell), local.get(name, ()))

    def _globals(self, function: FunctionType) -> None:
        scope = function.__globals__
        for name, uses in uses_in(function.__code__).outer.items():
            self.atoms.append(name)
            self._variable(scope, name, scope.get(name, MISSING), uses)

    def _variable(self, holder: object, name: str | None, value: object, uses: Uses) -> None:
        self.read.add((id(holder), name))
        reads = tuple(use for use in uses if use.path or not use.is_write)
        if len(reads) < len(uses):
            self._assign(holder, name, value)
        if value is not MISSING:
            self._parts.append((value, reads))

    def _attributes(self, value: object) -> None:
        attributes = self._uncached(value, kinds.own_attributes(value))
        self.read.add((id(getattr(value, "__dict__", value)), None))
        self._push("attributes", [type(value), *attributes, *attributes.values()])

    def _uncached(self, value: object, attributes: Any) -> Any:
        if self._with_cached or type(attributes) is not dict:
            return attributes
        return {name: part for name, part in attributes.items() if not kinds.is_cached_property(type(value), name)}

    def _buffer(self, value: Any) -> bool:
        """Add an array, a NumPy number or a ctypes value by its bytes. Return false for any other value."""
        try:
            view = memoryview(value)
        except (TypeError, ValueError):
            return False
        with view:
            if callable(value) or "O" in view.format:  # these hold addresses
                return False
            self.size += view.nbytes // _BYTES_PER_PART
            digest = hashlib.sha256(view.tobytes()).digest() if self.is_complete else None
            self.atoms.append((view.format, view.shape, view.strides, str(getattr(value, "dtype", "")), digest))
        self._attributes(value)
        return True

    def _reduced(self, value: Any) -> bool:
        """Add an object that has an `==`, by what `copy` and `pickle` take it to be. Return false for any other."""
        if not kinds.can_be_copied(type(value)) or getattr(value, "__dict__", None) is value:
            return False
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
            parts = [list(part) if isinstance(part, Iterator) else self._uncached(value, part) for part in reduced]
        except Exception as error:  # each class refuses with an error of its own
            log_error(f"Reducing a {type(value).__name__}", error)
            return False
        self._push("reduced", [type(value), reduced] if isinstance(reduced, str) else parts)
        return True

    def _object(self, value: Any) -> None:
        kind = type(value)
        is_native = has_native_state(kind)
        if is_native and kinds.has_equality(kind) and kind.__hash__ is not None:
            self.atoms.append((Identity(kind), value))
            self.is_opaque = True
            return
        self._identity(value)
        if self._opens_objects:
            self._push("content", _native_content(value))
        if _is_machinery(value):
            self.is_opaque |= is_native or bool(kinds.own_attributes(value))
        elif self._opens_objects:
            self._attributes(value)
            if is_native:
                self.is_opaque = True
                names = (name for base in kind.__mro__ for name, found in vars(base).items() if _is_field(found))
                self._push("fields", [field for name in names if type(field := _field(value, name)) in LITERALS])


def cell_value(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not assigned yet
        return MISSING


def is_generated(function: FunctionType) -> bool:
    """Return whether `exec` made the function, with globals that are no module's."""
    return "__spec__" not in function.__globals__


def without_our_wrapper(function: object) -> object:
    """Return the function that `hoist` wraps, since the wrapper only passes its arguments on."""
    is_ours = isinstance(function, FunctionType) and function.__globals__.get("__package__") == _OPS_PACKAGE
    return getattr(function, "__wrapped__", function) if is_ours else function


def _native_content(value: Any) -> list[object]:
    """Return what a subclass of a container holds, or how far a generator or an iterator has got."""
    if isinstance(value, dict):
        return list(dict.items(value))
    if isinstance(value, _CONTAINERS):
        return list(value)
    if isinstance(value, torch.Generator):
        return [bytes(value.get_state().tolist())]
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return [hash(value.getstate()[1])]
    if type(value).__module__.startswith("numpy.random"):
        generator = getattr(value, "bit_generator", None) or getattr(value, "_bit_generator", value)
        return [getattr(generator, "state", None)]
    if isinstance(value, Iterator):
        return [repr(value) if isinstance(value, itertools.count) else operator.length_hint(value)]
    return []


def _is_machinery(value: object) -> bool:
    """Return whether it is a logger, a lock, a loaded library or the like, whose insides change as it is used."""
    holds_data = kinds.has_equality(type(value)) or isinstance(value, _NAMESPACES)
    return not holds_data and is_standard(type(value).__module__)


def _has_plain_lookup(owner: object) -> bool:
    lookup = kinds.class_attribute(type(owner), "__getattribute__")
    return not (isinstance(lookup, FunctionType) or isinstance(owner, torch.Tensor) or _is_machinery(owner))


def _is_field(descriptor: object) -> bool:
    """Return whether it is a slot, a field of a named tuple, or an attribute of a native object."""
    is_native_property = isinstance(descriptor, property) and not isinstance(descriptor.fget, FunctionType)
    return is_native_property or isinstance(descriptor, (MemberDescriptorType, GetSetDescriptorType, _TUPLE_FIELD))


def _field(owner: object, name: str) -> object:
    try:
        return getattr(owner, name)
    except Exception as error:  # a native getter may raise anything
        log_error(f"Reading the attribute {name}", error)
        return MISSING


def _is_data(name: str, value: object) -> bool:
    is_code = callable(value) or isinstance(value, ModuleType) or hasattr(type(value), "__get__")
    return not (is_code or name.startswith("__") or name == "_abc_impl")


def _metadata(tensor: Any) -> Hashable:
    is_strided = tensor.layout is torch.strided and not tensor.is_nested
    sizes = (tuple(tensor.shape), tensor.stride()) if is_strided else object()
    return tensor.dtype, tensor.device, tensor.requires_grad, sizes


def _order(item: object) -> str:
    """Return a sort key for the items of a set. A tie can only make two equal sets look different."""
    if type(item) in LITERALS or isinstance(item, enum.Enum):
        return repr(item)
    if type(item) in (tuple, frozenset):
        parts = list(map(_order, item))  # type: ignore[call-overload]
        return repr(parts if type(item) is tuple else sorted(parts))
    return kinds.import_name(item) or type(item).__qualname__
