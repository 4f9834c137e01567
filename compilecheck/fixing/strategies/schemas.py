"""Decides which values an op can take and return, and how they are annotated."""

import re

import libcst as cst

from ...model.fixing import Evaluated, Sort
from ..codegen.extraction import Parameter
from ..codegen.facts import SCALARS
from ..codegen.region import Region
from ..codegen.spelling import string
from ..codegen.uses import is_dereferenced, is_tested_for_none, may_be_none, mentions

NUMBER = "torch.types.Number"
"""This annotation takes a bool, an int or a float, and hands each to the kernel as it is."""
_IN_LISTS = {Sort.INT, Sort.FLOAT, Sort.BOOL, Sort.TENSOR}


def type_of(seen: Evaluated | None) -> str | None:
    """Return the value's type, if a schema can hold it. A value that was always `None` counts as an optional tensor."""
    if seen is None:
        return None
    sorts, items = set(seen.sorts) - {Sort.NONE}, set(seen.item_sorts)
    if sorts != {Sort.SEQUENCE}:
        name = _one_type(sorts or {Sort.TENSOR})
    else:  # the op gets a copy of a list, so it must not be one that changes
        fits = items <= _IN_LISTS and (seen.can_be_constant or seen.has_tensors)
        name = f"list[{item}]" if fits and (item := _one_type(items)) else None
    return f"{name} | None" if name and Sort.NONE in seen.sorts else name


def _one_type(sorts: set[Sort]) -> str | None:
    if sorts == {Sort.INT, Sort.FLOAT}:
        return Sort.FLOAT.value
    return next(iter(sorts)).value if len(sorts) == 1 and sorts <= {*SCALARS, Sort.TENSOR} else None


def can_enter(seen: Evaluated) -> bool:
    return bool(type_of(seen)) or seen.can_be_constant


def can_leave(seen: Evaluated) -> bool:
    is_several = seen.sorts == (Sort.SEQUENCE,) and seen.item_sorts == (Sort.TENSOR,)
    return is_several or seen.sorts in ((Sort.TENSOR,), (Sort.NONE,))


def is_number(seen: Evaluated) -> bool:
    """Return whether an op can return the value as a tensor with no dimensions."""
    return seen.sorts in ((Sort.INT,), (Sort.FLOAT,), (Sort.BOOL,))


def is_numpy(seen: Evaluated) -> bool:
    """Return whether an op can return the value as tensors, which its caller turns into NumPy arrays again."""
    return seen.is_numpy


def annotation(parameter: Parameter, region: Region) -> str:
    """Return the type that was seen, widened by what the code around the launch allows."""
    seen, source = parameter.seen, region.source
    assert seen
    if not (observed := type_of(seen)):
        kind = string(seen.class_name, source) if source.is_global(seen.class_name) else "object"
        return f"compilecheck.Constant[{kind}]"
    words, name = _declared_words(parameter, region), observed.removesuffix(" | None")
    if seen.sorts == (Sort.NONE,):
        name = next((word for word in ("float", "int", "bool", "str") if word in words), name)
    if (name == "int" and "float" in words) or {Sort.INT, Sort.FLOAT} <= {*seen.sorts}:
        name = NUMBER
    is_optional = Sort.NONE in seen.sorts or bool({"None", "Optional"} & words)
    is_optional |= any(is_tested_for_none(source, part, parameter.argument) for part in region.parts)
    if name == Sort.TENSOR.value:
        is_optional |= may_be_none(source, region.facts, region.function, parameter.argument)
    return f"{name} | None" if is_optional else name


def has_unknown_type(parameter: Parameter, region: Region) -> bool:
    """Return whether the value was always `None`, and the code does not show what else it may be."""
    if not parameter.seen or parameter.seen.sorts != (Sort.NONE,):
        return False
    found = mentions(region.source, region.function or region.parts[0], parameter.argument)
    is_declared = _declared_words(parameter, region) & {"float", "int", "bool", "str", "Tensor"}
    return not is_declared and not any(is_dereferenced(region.source, node) for node in found)


def _declared_words(parameter: Parameter, region: Region) -> set[str]:
    """Return the words in the annotation and the default that the user gave the parameter."""
    original = parameter.original
    if not original or not region.function or original.name.value in region.assigns(region.function.body):
        return set()
    return set(re.findall(r"\w+", region.source.code(original.with_changes(name=cst.Name("_")))))
