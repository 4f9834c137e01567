"""Notices when the call of a custom op turns a symbolic number into a constant of the graph."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree

from . import custom_ops
from .operands import source_text


@dataclass(frozen=True)
class Specialized:
    op: str
    parameter: str
    is_float: bool
    sources: tuple[str, ...]
    """Guards reach the values that the number was computed from by these expressions."""


def specialized_by(target: Any, args: Any, kwargs: Any) -> Iterator[Specialized]:
    """Yield the numbers that the schema makes this call on fake tensors fix."""
    name, op = custom_ops.name_of(target), target
    if isinstance(target, torch._ops.OpOverloadPacket):
        op = getattr(target, target.overloads()[0])
    if not (name and isinstance(op, torch._ops.OpOverload) and custom_ops.is_foreign(name)):
        return
    given = {**dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)), **kwargs}
    for parameter, value in given.items():
        for number in _pytree.tree_leaves(value):
            is_float = isinstance(number, torch.SymFloat)
            if is_float or (isinstance(number, torch.SymInt) and _is_plain_int(op, parameter)):
                known = number.node.shape_env.var_to_sources
                sources = (source for symbol in number.node._expr.free_symbols for source in known.get(symbol, ()))
                yield Specialized(name, parameter, is_float, tuple(map(source_text, sources)))


def _is_plain_int(op: Any, parameter: str) -> bool:
    # Both `int` and `SymInt` have the type `int`. Only the schema's text tells them apart.
    declared = (part.partition("=")[0].split() for part in str(op._schema).partition("(")[2].split(", "))
    return any(words[0].startswith("int") and words[1].rstrip(")") == parameter for words in declared if words[1:])
