"""Draining what a target prints."""

import os
import threading
import time

from ..model.events import Printed

KEPT_BYTES = 4000
_SETTLE_SECONDS = 0.02


class OutputTail:
    """A pipe that is read as fast as it is written, of which only the end is kept."""

    def __init__(self) -> None:
        self._source, self.sink = os.pipe()
        self._lock = threading.Lock()
        self._tail, self._total = b"", 0
        # Never joined: a stray process could hold the pipe open for as long as it likes.
        threading.Thread(target=self._drain, daemon=True).start()

    def _drain(self) -> None:
        while chunk := os.read(self._source, 1 << 16):
            with self._lock:
                self._tail = (self._tail + chunk)[-KEPT_BYTES:]
                self._total += len(chunk)
        os.close(self._source)

    def take(self) -> Printed:
        """What was printed since the last call."""
        time.sleep(_SETTLE_SECONDS)  # the last words may still be in the pipe
        with self._lock:
            tail, total = self._tail, self._total
            self._tail, self._total = b"", 0
        return Printed(tail.decode(errors="replace"), total, cut=total > len(tail))
