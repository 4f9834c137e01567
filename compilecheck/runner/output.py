"""Reads what a worker printed, and the stack that it dumped as it died."""

import linecache
import os
import re
import threading
import time

from ..model.code import LONGEST_SOURCE_LINE, Frame, Owner, Roots
from ..model.events import Printed

KEPT_BYTES = 4000
_SETTLE_SECONDS = 0.02
_THREAD = re.compile(r"^(Current thread|Thread|Stack) .*most recent call first.*$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")


class OutputTail:
    """Reads a pipe as fast as it is written, and keeps only the end of the output."""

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
        """Return what was printed since the last call."""
        time.sleep(_SETTLE_SECONDS)  # the last words may still be in the pipe
        with self._lock:
            tail, total = self._tail, self._total
            self._tail, self._total = b"", 0
        return Printed(tail.decode(errors="replace"), total, cut=total > len(tail))


def parse_dump(text: str, roots: Roots) -> tuple[Frame, ...]:
    """Return the stack of the thread at fault, outermost frame first."""
    _, *pieces = _THREAD.split(text)
    threads = [(heading, _frames(body, roots)) for heading, body in zip(pieces[::2], pieces[1::2], strict=True)]
    # A signal may be handled on a thread that runs no Python. The main thread is listed last.
    threads.reverse()
    threads.sort(key=lambda thread: thread[0] == "Thread")
    with_users_code = (frames for _, frames in threads if any(frame.owner is Owner.USER for frame in frames))
    return next(with_users_code, threads[0][1] if threads else ())


def _frames(body: str, roots: Roots) -> tuple[Frame, ...]:
    frames: list[Frame] = []
    for escaped_file, line, function in reversed(_FRAME.findall(body)):
        file = _unescaped(escaped_file)
        source = linecache.getline(file, int(line)).rstrip()[:LONGEST_SOURCE_LINE]
        owner = roots.owner(file)
        called_by_torch = bool(frames) and frames[-1].owner is Owner.TORCH  # as inductor's code is
        if owner is Owner.USER and (not source or (called_by_torch and not roots.is_in_project(file))):
            owner = Owner.GENERATED
        if owner is not Owner.CHECKER:
            frames.append(Frame(roots.shorten(file), int(line), _unescaped(function), owner, source=source))
    return tuple(frames)


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1] or match[2] or match[3], 16)), text)
