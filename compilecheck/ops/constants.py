"""Keeps the values of constants. A graph carries a token for each: a string that stands for the value."""

import contextlib
import enum
import hashlib
import os
import re
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch

from .._torch.wrapping import graph_caches
from .._torch.wrapping.trace import Trace, is_being_traced
from ..values.classes import LITERALS
from .keys.code_state import CodeState, digest, text_of
from .keys.snapshots import Snapshot
from .keys.state import MOST_PARTS, State
from .keys.trees import holds_a_tensor
from .keys.uses import Uses
from .shared_values import SharedValues

_BY_CONTENT, _LOCAL, _EXPORTED = "#", "#local-", "#object-"
CALL_NUMBER = "@"
"""This follows the token in a graph's later calls with one object, since the compiler merges equal calls."""
_DIGITS = 24
_LONGEST_LABEL = 60
_MOST_IMMUTABLE = 1024
# Records that no graph needs are dropped, oldest first, to keep their sizes below `MOST_PARTS`.
_LEAST_SIZE = 100
_SIZE_OF_A_KEPT_OBJECT = MOST_PARTS // 3


class Record:
    """Holds the value that a token stands for."""

    def __init__(self, snapshot: Snapshot) -> None:
        snapshot.detach()
        self.snapshot, value = snapshot, snapshot.value()
        self.label = _label(value)
        token = f"{self.label}{_BY_CONTENT}{_hash(snapshot.key)}" if snapshot.is_portable else None
        self.is_local = token is None or token in RECORDS  # as when a notebook defines a class again
        """Its token means nothing to another process, so no graph that holds it may be cached."""
        self.token = token if token and not self.is_local else f"{self.label}{_LOCAL}{os.urandom(_DIGITS // 2).hex()}"
        self.content = None if snapshot.is_immutable else self._content_of(value)
        """This is the content of the copy, if a launch could change it."""
        self.shared: Callable[[], SharedValues | None] | None = None
        """This gives what both a launch and some graph can reach in its objects."""
        self._value = [] if snapshot.objects else [value]
        self._watchers = [weakref.ref(found.get(), self._drop) for found in snapshot.objects if found.is_weak]

    def value(self) -> Any:
        return self._value[0] if self._value else self.snapshot.value()

    def is_current(self) -> bool:
        """Return whether the token still stands for the value that it was made for."""
        return RECORDS.get(self.token) is self and (
            self.content is None or self._content_of(self.value()) == self.content
        )

    def require_unchanged(self, value: object, subject: str) -> None:
        if self._content_of(value) != self.content:
            self._drop()
            raise RuntimeError(
                f"{subject} was changed by the op, which gets a copy of it. Keep what the op writes in a tensor "
                "argument, or in an instance of a class that has no `==`."
            )

    def key_for(self, value: object, uses: Uses, subject: str, *, opens_tensors: bool = True) -> Hashable:
        """Return a key for all that a function with these uses can see of the constant."""
        if not self.snapshot.has_references:
            return self.snapshot
        state = State(opens_tensors=opens_tensors).add(value, uses)
        if state.tensors:
            raise holds_a_tensor(subject)
        if not state.is_complete:
            raise TypeError(f"{subject} has over {MOST_PARTS:,} parts to compare. Pass only what is needed of it.")
        return self.snapshot, state.key

    def exported_token(self) -> str:
        """Return a token by which another process can find an equal value, if its whole content can be seen."""
        found = digest(CodeState().add(self.value())) if self.is_local else None
        return f"{self.label}{_EXPORTED}{found[:_DIGITS]}" if found else self.token

    def _content_of(self, value: object) -> Hashable:
        return State.of_copy(value, [found.get() for found in self.snapshot.objects])

    def _drop(self, _: object = None) -> None:
        # It takes no lock, since the garbage collector may call it at any point.
        if RECORDS.get(self.token) is self:
            RECORDS.pop(self.token, None)
            _by_snapshot.pop(self.snapshot, None)
            _unneeded.pop(self.token, None)


class _Records(dict[str, Record]):
    def __missing__(self, token: str) -> Record:
        if CALL_NUMBER in token:
            return self[token.partition(CALL_NUMBER)[0]]
        if _EXPORTED in token:  # an object's content may change, so it is compared at each call
            label = token.partition(_EXPORTED)[0]
            for record in reversed(list(self.values())):
                with contextlib.suppress(ReferenceError):
                    if record.label == label and record.exported_token() == token:
                        return record
        if _LOCAL in token:
            raise LookupError(
                f"the constant {token} stands for an object that has been freed, or for one in another process. Keep "
                "the object until the backward has run. A constant of a saved program cannot hold a tensor or a native "
                "object."
            )
        raise LookupError(
            f"the constant {token} is not known in this process. Pass each constant of an exported program to the op's "
            "`warm_up` first, and keep those that are objects."
        )


RECORDS = _Records()
_by_snapshot: dict[Snapshot, Record] = {}
_unneeded: OrderedDict[str, int] = OrderedDict()
"""Holds the sizes of the records that no graph is known to hold, by token."""
_immutable: dict[int, tuple[Record, object]] = {}
"""The keys are the values' `id`s, which is why each value is kept too."""
_adding = threading.RLock()


def subject_of(op: str, parameter: str) -> str:
    """Return the words by which an error names a constant."""
    return f"the constant `{parameter}` of {op}"


def value_of(token: str) -> Any:
    return RECORDS[token].value()


def token_for(value: object, subject: str) -> str:
    """Return the token for a call that Dynamo does not trace. `subject` names the argument in an error."""
    record = record_for(value, subject)
    return token_in_graph(record) if is_being_traced() else record.token


def token_in_graph(record: Record, trace: Trace | None = None) -> str:
    """Return the token that a graph holds for the record. `trace` is given if Dynamo makes the graph."""
    keep(record)
    graph_caches.note_token(record.token, by_dynamo=trace is not None)
    is_export = torch.compiler.is_exporting() or (trace is not None and trace.is_export)
    return record.exported_token() if is_export else record.token


def keep(record: Record) -> Record:
    """Keep a record for as long as its objects live."""
    _unneeded.pop(record.token, None)
    return record


def record_for(value: object, subject: str) -> Record:
    if (known := _immutable.get(id(value))) and known[0].token in RECORDS:
        return known[0]
    snapshot = Snapshot(value, subject)
    record = _by_snapshot.get(snapshot)
    if record is None or not record.is_current():
        record = _add(snapshot)
    if record.content is None and not record.snapshot.objects:
        if len(_immutable) >= _MOST_IMMUTABLE:
            _immutable.clear()
        _immutable[id(value)] = record, value
    return record


def _add(snapshot: Snapshot) -> Record:
    with _adding:
        is_needed = False
        if earlier := _by_snapshot.get(snapshot):
            if earlier.is_current():
                return earlier
            is_needed = earlier.token not in _unneeded
            earlier._drop()
        room = MOST_PARTS - sum(list(_unneeded.values()))
        while room < 0 and _unneeded:
            token, size = _unneeded.popitem(last=False)
            if oldest := RECORDS.get(token):
                oldest._drop()
            room += size
        record = Record(snapshot)
        RECORDS[record.token] = _by_snapshot[snapshot] = record
        if not is_needed:
            keeps_objects = not all(found.is_weak for found in snapshot.objects)
            _unneeded[record.token] = _SIZE_OF_A_KEPT_OBJECT if keeps_objects else max(snapshot.size, _LEAST_SIZE)
        return record


def _hash(key: object) -> str:
    return hashlib.sha256(text_of(key).encode(errors="backslashreplace")).hexdigest()[:_DIGITS]


def _label(value: object) -> str:
    """Return a name for people who read a graph. It ends up in a schema and in generated code, so it has no quotes."""
    if isinstance(value, enum.Enum) or (type(value) in LITERALS and not (type(value) is int and abs(value) > 2**64)):
        text = str(value)
    else:
        text = value.__name__ if isinstance(value, type | type(_label)) else type(value).__name__
    return re.sub(r"[^\w.-]", "", text[:_LONGEST_LABEL], flags=re.ASCII)


def _after_fork() -> None:
    global _adding
    _adding = threading.RLock()  # a thread that no longer exists may have held it


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
