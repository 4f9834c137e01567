"""Which values an op can take and give, and their annotations."""

import re

import libcst as cst

from ...model.studies import Evaluated, Sort
from ..syntax.extraction import Parameter
from ..syntax.facts import SCALARS
from ..syntax.region import Region
from ..syntax.spelling import string

_IN_LISTS = {Sort.INT, Sort.FLOAT, Sort.BOOL, Sort.TENSOR}


def type_of(seen: Evaluated | None) -> str | None:
    """If a schema can hold it. What was only ever `None` is taken for an optional tensor."""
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
    sorts = {Sort.FLOAT} if sorts == {Sort.INT, Sort.FLOAT} else sorts
    return next(iter(sorts)).value if len(sorts) == 1 and sorts <= {*SCALARS, Sort.TENSOR} else None


def can_enter(seen: Evaluated) -> bool:
    return bool(type_of(seen)) or seen.can_be_constant


def can_leave(seen: Evaluated) -> bool:
    is_several = seen.sorts == (Sort.SEQUENCE,) and seen.item_sorts == (Sort.TENSOR,)
    return is_several or seen.sorts in ((Sort.TENSOR,), (Sort.NONE,))


def annotation(parameter: Parameter, region: Region) -> str:
    """What was seen, widened by what the function's own signature allows."""
    seen, original, source = parameter.seen, parameter.original, region.source
    assert seen
    if not (observed := type_of(seen)):
        kind = string(seen.class_name, source) if source.is_global(seen.class_name) else "object"
        return f"compilecheck.Constant[{kind}]"
    if not original or not region.function or original.name.value in region.assigns(region.function.body):
        return observed
    words = re.findall(r"\w+", source.code(original.with_changes(name=cst.Name("_"))))
    name = observed.removesuffix(" | None")
    if seen.sorts == (Sort.NONE,) or name == "int":
        name = next((word for word in ("float", "int", "bool", "str") if word in words), name)
    return f"{name} | None" if {"None", "Optional"} & {*words, *observed.split()} else name
