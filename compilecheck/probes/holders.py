"""Objects among the arguments in which a call replaces tensors, as it does in a cache that grows."""

import copy
import types
from collections.abc import Iterator
from typing import Any

import torch

_DEEPEST = 6
_MOST_CONTAINERS = 10_000
_MOST_ENTRIES = 1000
"""A longer container is data, such as a vocabulary."""
_NOT_ENTERED = (torch.Tensor, torch.nn.Module, type, types.ModuleType, types.FunctionType)


class Holder:
    """Remembers what each list, dict and attribute within the object is bound to.

    An object whose tensors stay in place is left alone, since a counter in it is what makes compiled code recompile.
    """

    def __init__(self, root: object, label: str) -> None:
        self._root, self._label = root, label
        self._saved = [(container, copy.copy(container)) for _, container in _containers(root, label)]
        self._tensors = self.tensors()

    def __bool__(self) -> bool:
        return bool(self._saved)

    def tensors(self) -> dict[str, torch.Tensor]:
        entries = (
            entry for name, container in _containers(self._root, self._label) for entry in _entries(name, container)
        )
        return {name: value for name, value in entries if isinstance(value, torch.Tensor)}

    def replaced(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in self.tensors().items() if self._tensors.get(name) is not tensor}

    def restore(self) -> None:
        if self.replaced() or len(self.tensors()) != len(self._tensors):
            for container, contents in self._saved:
                if isinstance(container, list):
                    container[:] = contents
                else:
                    container.clear()
                    container.update(contents)


def _containers(root: object, label: str) -> Iterator[tuple[str, Any]]:
    """An object's `__dict__` has a name that ends in a dot."""
    pending, seen = [(label, root, 0)], set[int]()
    for name, value, depth in pending:  # grows as it goes
        if id(value) in seen or isinstance(value, _NOT_ENTERED) or depth > _DEEPEST or len(seen) > _MOST_CONTAINERS:
            continue
        if not isinstance(value, list | tuple | dict):
            if type(value).__dictoffset__ == 0:
                continue
            name, value = f"{name}.", object.__getattribute__(value, "__dict__")
        if id(value) not in seen and len(value) <= _MOST_ENTRIES:
            seen.add(id(value))
            pending += ((part, item, depth + 1) for part, item in _entries(name, value))
            if type(value) in (list, dict):
                yield name, value


def _entries(name: str, container: Any) -> Iterator[tuple[str, Any]]:
    for key, item in list(container.items() if isinstance(container, dict) else enumerate(container)):
        yield f"{name}{key}" if name.endswith(".") else f"{name}[{key!r}]", item
