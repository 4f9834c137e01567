"""Notices when a launch changes a value in its constant that compiled code has read.

Dynamo reads such a value once, before the graph runs, so the graph would go on with the old one.
"""

from collections.abc import Mapping
from typing import Any

from .._torch.wrapping.trace import Place
from ..values.classes import LITERALS
from .keys import kinds
from .keys.state import State


def changed_by_the_op(subject: str, name: str) -> RuntimeError:
    return RuntimeError(
        f"{subject} holds `{name}`, which the op changes and the compiled code reads. Keep that value in a tensor, "
        "and list the tensor in `mutates_args`."
    )


class SharedValues:
    def __init__(self) -> None:
        self._places: dict[Place, tuple[kinds.Identity, str]] = {}

    def __bool__(self) -> bool:
        return bool(self._places)

    def add(self, state: State, reads: Mapping[Place, str]) -> None:
        """Add what the graph reads from the objects that the launch uses as a whole, and so could change."""
        owners = state.parts_by_id()
        for (identity, name), label in reads.items():
            owner = owners.get(identity)
            is_value = name is not None or isinstance(owner, list | set)
            if is_value and owner is not None and (identity, None) in state.read and not kinds.is_definition(owner):
                self._places[identity, name] = kinds.Identity(owner), label

    def values(self) -> list[object]:
        return [_value(owner.get(), name) for (_, name), (owner, _) in self._places.items()]

    def require_unchanged(self, before: list[object], subject: str) -> None:
        for (_, label), old, new in zip(self._places.values(), before, self.values(), strict=False):
            if old != new:
                raise changed_by_the_op(subject, label)


def _value(owner: Any, name: str | None) -> object:
    if name is None:
        return list(map(_key, owner))
    return _key(dict.get(owner, name) if isinstance(owner, dict) else kinds.own_attributes(owner).get(name))


def _key(value: object) -> object:
    return kinds.literal_key(value) if type(value) in LITERALS else id(value)
