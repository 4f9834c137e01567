"""Finds out whether a function that ran during a trace has changed something that the trace had already read."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from types import CellType, MethodType
from typing import Any, NoReturn

import torch

from ...model.log import log_error
from .trace import Trace, label_of

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_ABSENT = object()
_LOADS = ("LOAD_", "PUSH_NULL", "PRECALL", "KW_NAMES", "NOT_TAKEN", "NOP", "EXTENDED_ARG", "BINARY_", "BUILD_")


@dataclass(frozen=True)
class Change:
    name: str
    is_harmless: bool
    """Tracing again from the start gives what Python would have given."""


class ReadValues:
    """Holds what the trace has read or holds a copy of, taken before the function runs."""

    def __init__(self, trace: Trace, caller: Any) -> None:
        """Take the snapshot. `caller` is Dynamo's translator for the frame that calls the function."""
        self._trace, self._caller = trace, caller
        self._alive: list[object] = []
        self._views = [(view, view(), source, guard) for view, source, guard in self._watched()]
        self._copies = [(value, self._content(value)) for value in trace.output.side_effects.keepalive]

    def changes(self) -> Iterator[Change]:
        self._refresh_closure()
        for view, before, source, guard in self._views:
            # Some sources make a new object each time that they are evaluated.
            if before != (after := view()) and after == view():
                yield Change(label_of(source), guard is not None and self._only_decides_on_the_call(guard))
        if any(self._content(value) != before for value, before in self._copies):
            yield Change("", is_harmless=True)

    def restart(self) -> NoReturn:
        from torch._dynamo.exc import UnspecializeRestartAnalysis

        # Unlike its base class, this lets the next attempt take another path through the code.
        raise UnspecializeRestartAnalysis(restart_reason="a hoisted function changed what the trace had read")

    def _watched(self) -> Iterator[tuple[Any, Any, Any]]:
        for guard in list(self._trace.output.guards):
            if guard.name:
                yield functools.partial(self._view, guard.originating_source, guard), guard.originating_source, guard
        for source in self._held_sources():
            yield functools.partial(self._view, source, None), source, None

    def _held_sources(self) -> set[Any]:
        """Return the sources of the values in variables. Dynamo guards such a value only once it is used."""
        from torch._dynamo import variables

        held = list(self._trace.output.side_effects.store_attr_mutations.values())
        translator = self._caller
        while translator is not None:
            held += [translator.stack, translator.symbolic_locals]
            translator = getattr(translator, "parent", None)
        sources, pending, seen = set(), [part for group in held for part in _values(group)], set()
        for variable in pending:
            if not isinstance(variable, variables.VariableTracker) or id(variable) in seen:
                continue
            seen.add(id(variable))
            variable = variable.unwrap()
            if variable.source is None:
                pending += _values(vars(variable).get("items"))
            elif type(variable) is not variables.CellVariable:
                sources.add(variable.source)
        return sources

    def _view(self, source: Any, guard: Any) -> object:
        """Return as much of the source's value as the guard depends on."""
        try:
            value = self._trace.evaluate(source)
            options = getattr(guard and guard.create_fn, "keywords", {})
            if "key" in options:
                return options["key"] in value
            if "attr" in options:
                return options["attr"] in getattr(value, "__dict__", ()), hasattr(type(value), options["attr"])
        except Exception as error:  # the function may have deleted it, and not every source is an expression
            log_error("Reading a guarded value", error)
            return _ABSENT
        reads_items = guard is not None and "TYPE_MATCH" not in guard.inner_create_fn().__name__
        is_read = reads_items or isinstance(value, torch.Tensor)
        return self._identity(value), self._content(value) if is_read and guard else None

    def _identity(self, value: object) -> object:
        if isinstance(value, MethodType):
            return id(value.__func__), id(value.__self__)
        self._alive.append(value)  # or a new object could get its `id`
        return (type(value), repr(value)) if type(value) in _SCALARS else id(value)

    def _content(self, value: Any) -> object:
        if isinstance(value, torch.Tensor):
            return None if value.is_inference() else value._version
        if isinstance(value, dict):
            return [self._identity(part) for item in dict.items(value) for part in item]
        if isinstance(value, list | set):
            return list(map(self._identity, value))
        with contextlib.suppress(ValueError):  # an empty cell
            return self._identity(value.cell_contents) if type(value) is CellType else None
        return None

    def _refresh_closure(self) -> None:
        """Update the closure's variables in Dynamo's copy of the frame, which still has their old values."""
        from torch._dynamo import variables

        root, effects = self._trace.output.root_tx, self._trace.output.side_effects
        cells = {id(effects.id_to_variable.get(id(cell))): cell for cell in effects.keepalive if type(cell) is CellType}
        for name in root.f_code.co_freevars:
            variable = root.symbolic_locals.get(name)
            if type(variable) is variables.CellVariable and id(variable) in cells:
                with contextlib.suppress(ValueError):
                    self._trace.output.local_scope[name] = cells[id(variable)].cell_contents

    def _only_decides_on_the_call(self, guard: Any) -> bool:
        """Return whether the value was first read by the test in `if not ready: set_up()`."""
        caller = self._caller
        test = _test_before(caller.instructions, caller.instruction_pointer - 1)
        if test is None or not guard.user_stack:  # torch 2.7 does not record where a value was read
            return False
        place = caller.f_code.co_filename, test
        return any((frame.filename, frame.lineno) == place for frame in guard.user_stack)


def _test_before(instructions: list[Any], call: int) -> int | None:
    """Return the line of the `if`, when the call at this position is the only statement under it."""
    start = call - 1
    while start > 0 and instructions[start].opname.startswith(_LOADS):
        start -= 1
    jump, after = instructions[start], instructions[call + 1 :]
    if not jump.opname.startswith("POP_JUMP") or after[0].opname != "POP_TOP":
        return None
    # Python copies the `return None` at the end of a function into each branch.
    other = instructions[instructions.index(jump.target) :]
    if jump.target is not after[1] and not (_returns_none(after[1:]) and _returns_none(other)):
        return None
    return int(jump.positions.lineno if jump.positions else jump.starts_line or 0)


def _returns_none(instructions: list[Any]) -> bool:
    first, *others = instructions[:2]
    is_return = first.opname == "RETURN_CONST" or (first.opname == "LOAD_CONST" and others[0].opname == "RETURN_VALUE")
    return is_return and first.argval is None


def _values(group: object) -> list[Any]:
    return list(group.values()) if isinstance(group, dict) else list(group) if isinstance(group, list) else []
