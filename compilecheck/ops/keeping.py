"""Keeps what was built for a model on that model, so that both are freed even if each refers to the other."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from ..values.classes import KEPT
from .keys.kinds import own_attributes
from .keys.state import State

T = TypeVar("T")

_MOST_PARTS = 1000


class _Kept(weakref.WeakKeyDictionary[object, dict[object, object]]):
    """Holds what was built for a model. A copy or a pickle of the model starts without any of it."""

    def __init__(self, model: object) -> None:
        super().__init__()
        self.owner = id(model)
        """A shallow copy of the model has this attribute too, and must not add to it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: object) -> Any:
        return None


def keep(value: T, objects: Iterable[object], keeper: object, key: object = None) -> Callable[[], T | None]:
    """Return a reference to the value, which lasts while the keeper does, and one of the models among the objects.

    The keeper has to hold the reference.
    """
    # Of several models, the newest is the likeliest to go first, as an adapter goes before its base.
    models = [found for found in objects if _is_model(found)][::-1]
    if not models:
        return lambda: value
    model = min(models, key=lambda found: _kept_on(found) is not None)
    for found in models:
        if _kept_on(found) is None:
            vars(found)[KEPT] = _Kept(found)
    vars(model)[KEPT].setdefault(keeper, {})[key] = value
    return weakref.ref(value)


def _kept_on(model: object) -> _Kept | None:
    kept = vars(model).get(KEPT)
    return kept if isinstance(kept, _Kept) and kept.owner == id(model) else None


def _is_model(value: object) -> bool:
    """Return whether values may be kept on it. Other objects are left alone, as programs iterate over their `vars`."""
    if isinstance(value, torch.nn.Module):
        return True
    if not type(value).__dictoffset__ or isinstance(value, type | torch.Tensor) or not isinstance(vars(value), dict):
        return False
    held = State(opens_objects=False, most_parts=_MOST_PARTS).add(own_attributes(value))
    return bool(held.tensors) or any(isinstance(part, torch.nn.Module) for part in held.objects)
