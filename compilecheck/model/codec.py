"""Converts dataclasses to and from JSON values, driven by their annotations."""

import dataclasses
import enum
import functools
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")


class Tagged:
    """Marks a dataclass that is encoded with the name of its class, so that it can be part of a union."""


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return [type(value).__name__, fields] if isinstance(value, Tagged) else fields
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    return value


def decode(kind: type[T], data: Any) -> T:
    return typing.cast(T, _decode(kind, data))


_field_types = functools.cache(typing.get_type_hints)


def _decode(kind: Any, data: Any) -> Any:
    if data is None:
        return None
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        if type(None) not in arguments:
            return _decode(next(member for member in arguments if member.__name__ == data[0]), data)
        return _decode(arguments[0], data)
    if origin is tuple:
        return tuple(_decode(arguments[0], item) for item in data)
    if origin is dict:
        return {key: _decode(arguments[1], item) for key, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields, data = _field_types(kind), data[1] if issubclass(kind, Tagged) else data
        return kind(**{name: _decode(fields[name], item) for name, item in data.items()})
    if isinstance(kind, enum.EnumMeta):
        return kind(data)
    return data
