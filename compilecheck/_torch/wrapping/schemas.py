"""An op's schema as plain data."""

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

REQUIRED: Any = inspect.Parameter.empty

# In the order of `Scalar` in fast_call.cpp.
_SCALARS = ("Tensor", "int", "float", "number", "bool", "str", "ScalarType", "Device")


class Argument(NamedTuple):
    name: str
    type: str
    """As torch prints it: `Tensor`, `Optional[List[int]]`."""
    default: object
    keyword_only: bool
    mutated: bool


class Schema(NamedTuple):
    arguments: tuple[Argument, ...]
    returns: tuple[str, ...]
    returns_alias: bool


def schema_of(overload: Any, function: Callable[..., object]) -> Schema:
    schema = overload._schema
    return Schema(
        tuple(_argument(argument, function) for argument in schema.arguments),
        tuple(str(result.real_type) for result in schema.returns),
        any(result.alias_info is not None for result in schema.returns),
    )


def _argument(argument: Any, function: Callable[..., object]) -> Argument:
    default = argument.default_value if argument.has_default_value() else REQUIRED
    if "ScalarType" in str(argument.real_type) and isinstance(default, int):  # the schema keeps only its number
        default = _python_default(function, argument.name)
    mutated = argument.alias_info is not None and argument.alias_info.is_write
    return Argument(argument.name, str(argument.real_type), default, argument.kwarg_only, mutated)


def _python_default(function: Callable[..., object], name: str) -> object:
    try:
        return inspect.signature(function).parameters[name].default
    except (KeyError, ValueError):
        return REQUIRED


def native_type(type_: str) -> tuple[int, bool, bool, bool] | None:
    """The scalar, and whether it is optional, a list, and a list of optionals. `None` if the fast path lacks it."""
    match = re.fullmatch(r"(Optional\[)?(List\[)?(Optional\[)?(\w+)\]*", type_.replace("SymInt", "int"))
    if match is None or match[4] not in _SCALARS:
        return None
    return _SCALARS.index(match[4]), bool(match[1]), bool(match[2]), bool(match[3])


def suits_fast_path(schema: Schema) -> bool:
    types = [argument.type for argument in schema.arguments]
    is_known = all(map(native_type, (*types, *schema.returns)))
    return is_known and any("Tensor" in type_ for type_ in types) and not schema.returns_alias


def as_dispatched(type_: str, value: Any) -> object:
    """What a kernel gets for this value: a list for a tuple, and a float for an integer."""
    if "List" in type_ and isinstance(value, list | tuple):
        return [as_dispatched(type_.replace("List", ""), item) for item in value]
    return float(value) if "float" in type_ and value is not None else value


def takes_every_argument(kernel: Callable[..., object], schema: Schema) -> bool:
    """The dispatcher leaves out arguments that equal their defaults, so a kernel can get by without them."""
    if all(argument.default is REQUIRED for argument in schema.arguments):
        return True
    keywords = dict.fromkeys(argument.name for argument in schema.arguments if argument.keyword_only)
    try:
        inspect.signature(kernel).bind(*range(len(schema.arguments) - len(keywords)), **keywords)
    except TypeError:
        return False
    except ValueError:  # native code, which gets no defaults but the schema's
        return True
    return True
