"""Shows what the target prints in one call, and not in each of the many."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any, TextIO

from ...model.events import Emit, TargetPrinted

_MOST_CHARACTERS = 4000


class _Copying:
    """Passes text on to a stream, and keeps the start of it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self.text = stream, ""

    def write(self, text: str) -> int:
        self.text += text[: _MOST_CHARACTERS - len(self.text)]
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _Silent(_Copying):
    """Drops what the thread that made it writes."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self._thread = threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else self._stream.write(text)


@contextlib.contextmanager
def prints_noted(emit: Emit) -> Iterator[None]:
    try:
        with contextlib.redirect_stdout(stream := _Copying(sys.stdout)):
            yield
    finally:
        if stream.text.strip():
            emit(TargetPrinted(stream.text))


def silenced() -> contextlib.AbstractContextManager[object]:
    return contextlib.redirect_stdout(_Silent(sys.stdout))
