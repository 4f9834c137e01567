"""Finds where an error is caught, without keeping it. Its traceback holds the frames, and they hold tensors."""

import weakref
from dataclasses import dataclass
from types import FrameType

from ..._torch.own_code import never_a_frame


@dataclass(frozen=True)
class Catcher:
    file: str
    module: str

    @classmethod
    def of(cls, frame: FrameType) -> "Catcher":
        return cls(frame.f_code.co_filename, str(frame.f_globals.get("__name__")))


class Raised:
    """Follows an error on its way to the program. A traceback starts at the frame that caught it."""

    def __init__(self, error: Exception, caller: FrameType | None) -> None:
        """Follow the error. One of a built-in class cannot be followed, so `caller` is taken to have caught it."""
        self._catcher = Catcher.of(caller) if caller else None
        self._error: weakref.ref[Exception] | None = None
        kind = type(error)
        if kind.__module__.startswith("torch.") and getattr(kind, "__del__", _on_freed) is _on_freed:
            kind.__del__ = _on_freed  # type: ignore[attr-defined]
            self._error, _FOLLOWED[id(error)] = weakref.ref(error), self

    def catcher(self) -> Catcher | None:
        """Return where the error was caught, or `None` if its traceback has been cleared, as `assertRaises` does."""
        if self._error and (error := self._error()) is not None:
            self.note(error)
        return self._catcher

    def note(self, error: BaseException) -> None:
        self._catcher = Catcher.of(error.__traceback__.tb_frame) if error.__traceback__ else None


_FOLLOWED: weakref.WeakValueDictionary[int, Raised] = weakref.WeakValueDictionary()


@never_a_frame
def _on_freed(error: BaseException, followed: weakref.WeakValueDictionary[int, Raised] = _FOLLOWED) -> None:
    """Note where the error was caught. The table is a default argument, since globals may be freed first at exit."""
    if raised := followed.pop(id(error), None):
        raised.note(error)
