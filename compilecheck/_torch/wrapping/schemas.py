"""Reads an op's schema as plain data, and recognizes the objects by which Python code refers to an op."""

import inspect
import re
from typing import Any, NamedTuple

import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket, _OpNamespace, _Ops

REQUIRED: Any = inspect.Parameter.empty

# In the order of `Scalar` in fast_call.cpp.
_SCALARS = ("Tensor", "int", "float", "number", "bool", "str", "ScalarType", "Device")


class Argument(NamedTuple):
    name: str
    type: str
    """The type is spelled as torch prints it: `Tensor`, `Optional[List[int]]`."""
    default: object
    keyword_only: bool
    mutated: bool


class Schema(NamedTuple):
    arguments: tuple[Argument, ...]
    returns: tuple[str, ...]
    returns_alias: bool


def schema_of(overload: Any) -> Schema:
    schema = overload._schema
    return Schema(
        tuple(map(_argument, schema.arguments)),
        tuple(str(result.real_type) for result in schema.returns),
        any(result.alias_info is not None for result in schema.returns),
    )


def _argument(argument: Any) -> Argument:
    default = argument.default_value if argument.has_default_value() else REQUIRED
    if "ScalarType" in str(argument.real_type) and isinstance(default, int):  # the schema keeps only its number
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            default = torch.ops.aten.empty.memory_format([0], dtype=default, device="meta").dtype
    mutated = argument.alias_info is not None and argument.alias_info.is_write
    return Argument(argument.name, str(argument.real_type), default, argument.kwarg_only, mutated)


def native_type(type_: str) -> tuple[int, bool, bool, bool] | None:
    """Return the scalar type and whether it is optional, a list and a list of optionals, or `None` if unsupported."""
    match = re.fullmatch(r"(Optional\[)?(List\[)?(Optional\[)?(\w+)\]*", type_.replace("SymInt", "int"))
    if match is None or match[4] not in _SCALARS:
        return None
    return _SCALARS.index(match[4]), bool(match[1]), bool(match[2]), bool(match[3])


def is_list_of_tensors(type_: str) -> bool:
    return "List" in type_ and "Tensor" in type_


def suits_fast_path(schema: Schema) -> bool:
    types = [argument.type for argument in schema.arguments]
    is_known = all(map(native_type, (*types, *schema.returns)))
    return is_known and any("Tensor" in type_ for type_ in types) and not schema.returns_alias


def as_dispatched(type_: str, value: Any) -> object:
    """Return what a kernel gets for this value: a list for a tuple, and a float for an integer."""
    if "List" in type_ and isinstance(value, list | tuple):
        return [as_dispatched(type_.replace("List", ""), item) for item in value]
    return float(value) if "float" in type_ and value is not None else value


def name_of_op(value: object) -> str | None:
    """Return `namespace::name`, with the overload if the value is one that has a name."""
    if isinstance(value, CustomOpDef):
        return str(value._qualname)
    if isinstance(value, OpOverload):
        return str(value.name())
    return str(value._qualified_op_name) if isinstance(value, OpOverloadPacket) else None


def path_of_op(value: object) -> str | None:
    """Return a text that also tells an op's definition, its overload and its packet apart."""
    return (name := name_of_op(value)) and f"{type(value).__name__} {name}"


def is_op_namespace(value: object) -> bool:
    """Return whether the value is `torch.ops` or one of its attributes."""
    return isinstance(value, _Ops | _OpNamespace)
