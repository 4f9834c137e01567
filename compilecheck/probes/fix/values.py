"""Records what the expressions of an instrumented copy evaluate to."""

import builtins
import dataclasses
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ...model.fixing import NOTICE, Evaluated, Sort
from ...values.tensors import is_plain, packed_as_uint8
from ...values.walk import holds_tensors
from ..target.calls import MOST_CALLS_EXPLORED, Call
from ..target.exercise import exercise
from ..target.subject import Subject
from ..target.variations import with_new_values

_MOST_VALUES = 64
"""This many values are recorded for each expression in each pass."""
_ELEMENTS_COMPARED = 256
_SMALLEST_ADDRESS = 2**40
_PLAIN = {
    bool: Sort.BOOL, int: Sort.INT, float: Sort.FLOAT, str: Sort.STR, type(None): Sort.NONE,
    torch.dtype: Sort.DTYPE, torch.device: Sort.DEVICE,
}  # fmt: skip


@dataclasses.dataclass
class _Site:
    sorts: dict[Sort, None] = dataclasses.field(default_factory=dict)
    item_sorts: dict[Sort, None] = dataclasses.field(default_factory=dict)
    lengths: set[int] = dataclasses.field(default_factory=set)
    classes: set[str] = dataclasses.field(default_factory=set)
    needs_gradient: bool = False
    is_passable: bool = True
    is_structured: bool = True
    is_numpy: bool = True
    passes: dict[int, list[Hashable]] = dataclasses.field(default_factory=lambda: defaultdict(list))


class ValueLog:
    """Records the values of an instrumented copy's expressions. It must exist before the copy is imported."""

    def __init__(self) -> None:
        self._sites: dict[int, _Site] = defaultdict(_Site)
        self._addresses: set[int] = set()
        self._alive: list[object] = []
        self._first_seen: dict[int, tuple[Hashable, object]] = {}
        self._pass: int | None = None
        setattr(builtins, NOTICE, self._notice)

    def events(self, subject: Subject, remade: Callable[[], Sequence[Call]]) -> Iterator[Evaluated]:
        """Run cold, warm, with other values, with inputs that are made anew, and with other float arguments."""
        varied = [dataclasses.replace(call, change=with_new_values, seed=call.seed + 1) for call in subject.calls]
        floats = [_with_other_floats(call) for call in subject.calls if float in map(type, call.values)]
        passes = subject.calls, subject.calls, varied, None, floats
        for number, calls in enumerate(passes):
            for call in (remade() if calls is None else calls)[:MOST_CALLS_EXPLORED]:
                self._pass = number
                exercise(subject, call)
                self._pass = None
        for number, site in self._sites.items():
            warm = [set(site.passes[at]) for at in (1, 2, 3) if at in site.passes]
            outlives_call = len(warm) < 2 or warm[0] == warm[1]
            yield Evaluated(
                number,
                tuple(site.sorts),
                tuple(site.item_sorts),
                min(site.lengths) if len(site.lengths) == 1 else None,
                min(site.classes) if len(site.classes) == 1 else "",
                site.needs_gradient,
                can_be_constant=site.is_passable and (outlives_call or site.is_structured),
                repeats=len(warm) > 1 and outlives_call,
                is_steady=len(warm) > 1 and all(values == warm[0] for values in warm),
                is_first_pass_only=not warm,
                follows_floats=bool(warm) and not warm[0].issuperset(site.passes[4]),
                is_numpy=site.is_numpy and len(site.classes) == 1,
            )

    def _notice(self, number: int, value: Any) -> Any:
        if self._pass is not None and len((site := self._sites[number]).passes[self._pass]) < _MOST_VALUES:
            site.passes[self._pass].append(identity := self._identity(value))
            site.sorts[sort := self._sort(value)] = None
            items = value if sort is Sort.SEQUENCE else (value,)
            if sort is Sort.SEQUENCE:
                site.item_sorts |= dict.fromkeys(map(self._sort, items[:_MOST_VALUES]))
                site.lengths.add(len(value))
            if sort is not Sort.NONE:
                site.classes.add(type(value).__name__)
                site.is_structured &= isinstance(value, dict | list | tuple) or dataclasses.is_dataclass(value)
                site.is_passable &= _is_passable(value) and Sort.ADDRESS not in (sort, *site.item_sorts)
            if site.is_passable and site.is_structured:  # a copy would miss a later change
                site.is_passable = self._first_seen.setdefault(id(value), (identity, value))[0] == identity
            site.is_numpy &= bool(items) and all(map(_is_array, items))
            site.needs_gradient |= torch.is_grad_enabled() and any(_needs_gradient(items))
        return value

    def _sort(self, value: Any) -> Sort:
        if isinstance(value, torch.Tensor):
            if is_plain(value) and value.numel():
                self._addresses.add(value.data_ptr())
            return Sort.TENSOR
        if type(value) is int and (value in self._addresses or _SMALLEST_ADDRESS <= value < 2**56):
            return Sort.ADDRESS
        if type(value) in (list, tuple, torch.Size):
            return Sort.SEQUENCE
        if callable(value) and _is_torchs(value):
            return Sort.TORCH
        return _PLAIN.get(type(value)) or (Sort.FUNCTION if inspect.isfunction(value) else Sort.OBJECT)

    def _identity(self, value: Any, depth: int = 3) -> Hashable:
        if type(value) in _PLAIN or type(value) is bytes:
            return repr(value)
        if isinstance(value, torch.Tensor):
            head = packed_as_uint8(value.detach()).flatten()[:_ELEMENTS_COMPARED].tolist() if is_plain(value) else None
            return str(value.dtype), repr(head)
        if depth and isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else value
            return tuple(self._identity(item, depth - 1) for item in list(items)[:_ELEMENTS_COMPARED])
        if depth and dataclasses.is_dataclass(value) and type(value).__eq__ is not object.__eq__:
            return self._identity([getattr(value, field.name, None) for field in dataclasses.fields(value)], depth - 1)
        if inspect.ismethod(value):
            return self._identity((value.__self__, value.__func__), 1)
        self._alive.append(value)  # or a later object could get its id
        return id(value)


def _with_other_floats(call: Call) -> Call:
    def changed(value: object) -> object:
        return 0.75 * value or 0.25 if type(value) is float else value

    return Call(tuple(map(changed, call.args)), {name: changed(value) for name, value in call.kwargs.items()})


def _is_torchs(value: Any) -> bool:
    while isinstance(value, functools.partial):
        value = value.func
    if isinstance(getattr(value, "__self__", None), torch.Tensor):
        return True
    module = getattr(value, "__module__", None) if inspect.isroutine(value) else type(value).__module__
    return str(module).partition(".")[0] == "torch" and not hasattr(value, "_torchdynamo_disable")


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return bool(numpy and type(value) is numpy.ndarray and value.dtype.kind in "biufc")


def _is_passable(value: Any) -> bool:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return not holds_tensors(value) and (isinstance(value, dict | list | Hashable))


def _needs_gradient(items: Iterable[object]) -> Iterator[bool]:
    return (isinstance(item, torch.Tensor) and item.requires_grad for item in items)
