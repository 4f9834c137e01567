"""Detects each `data_ptr()` call, and the moment at which that tensor's memory would be freed."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from unittest import mock

import torch

from .own_code import never_a_frame


@contextlib.contextmanager
def addresses_taken(notify: Callable[[torch.Tensor, FrameType], None]) -> Iterator[None]:
    real = torch.Tensor.data_ptr

    @never_a_frame
    def data_ptr(tensor: torch.Tensor) -> int:
        notify(tensor, sys._getframe(1))
        return int(real(tensor))

    with mock.patch.object(torch.Tensor, "data_ptr", data_ptr):
        yield


class HeldMemory:
    """Keeps a tensor's memory allocated, and calls `on_freed` at the moment when nothing else does."""

    def __init__(self, tensor: torch.Tensor, on_freed: Callable[["HeldMemory"], None]) -> None:
        self.storage, self.is_freed = tensor.untyped_storage(), False
        self._on_freed, self._users_at_death = on_freed, _users_at_death()
        self._users = 0
        self._watchers: list[weakref.ref[torch.Tensor]] = []
        self.follow(tensor)

    def follow(self, view: torch.Tensor) -> None:
        followed = [watcher() for watcher in self._watchers]
        new = (user for user in (view, view._base) if user is not None and not any(user is seen for seen in followed))
        self._watchers += [
            weakref.ref(tensor, functools.partial(self._on_death, tensor._base is None)) for tensor in new
        ]

    def stop(self) -> None:
        self._watchers.clear()

    @never_a_frame
    def _on_death(self, is_base: bool, _: object) -> None:
        earlier, self._users = self._users, _users(self.storage)
        # A base that only its view kept alive dies while that view, which died just before, still counts.
        goes_with_view = is_base and earlier == self._users == self._users_at_death + 1
        if not self.is_freed and (self._users <= self._users_at_death or goes_with_view):
            self.is_freed = True
            self._on_freed(self)


def _users(storage: torch.UntypedStorage) -> int:
    return int(torch._C._storage_Use_Count(storage._cdata))


@functools.cache
def _users_at_death() -> int:
    """Return a storage's use count as its last tensor's weak references fire, which differs between releases."""
    tensor = torch.empty(1, device="cpu")
    storage, counts = tensor.untyped_storage(), []
    weakref.finalize(tensor, lambda: counts.append(_users(storage)))
    del tensor
    return counts[0]
