"""Keeps what was built for a model on that model, so that both are freed even if each refers to the other."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from .keys.kinds import KEPT, own_attributes

T = TypeVar("T")


class _Kept(weakref.WeakKeyDictionary[object, dict[object, object]]):
    """A copy or a pickle of the model starts without any of it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: object) -> Any:
        return None


def keep(value: T, objects: Iterable[object], keeper: object, key: object = None) -> Callable[[], T | None]:
    """Return a reference to the value, which lasts while the keeper does, and the first model among the objects.

    The keeper has to hold the reference.
    """
    model = next(filter(_is_model, objects), None)
    if model is None:
        return lambda: value
    if not isinstance(vars(model).get(KEPT), _Kept):
        vars(model)[KEPT] = _Kept()
    vars(model)[KEPT].setdefault(keeper, {})[key] = value
    return weakref.ref(value)


def _is_model(value: object) -> bool:
    """Any other object is left as it is, since programs iterate over the `vars` of their settings."""
    if isinstance(value, torch.nn.Module):
        return True
    if not type(value).__dictoffset__ or isinstance(value, type | torch.Tensor) or not isinstance(vars(value), dict):
        return False
    return any(isinstance(part, torch.Tensor | torch.nn.Module) for part in own_attributes(value).values())
