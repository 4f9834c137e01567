"""Manages the folder in which watched processes leave their events, and the marker by which they are recognised."""

import contextlib
import json
import mmap
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from .codec import decode, encode
from .events import Event, to_line
from .mailbox import Mailbox
from .recorded import RecordingPlan

WATCH_VARIABLE = "COMPILECHECK_WATCH"
"""Under `run`, this variable names the folder."""


@dataclass(frozen=True)
class WatchFolder:
    path: str

    @property
    def marker(self) -> str:
        """Return the file that names the folder that report paths are relative to. A lost event empties it."""
        return os.path.join(self.path, "marker")

    def prepare(self, start: str, adapt: Sequence[str] = ()) -> None:
        with open(os.path.join(self.path, "adapt"), "w", encoding="utf-8") as names:
            names.write(" ".join(adapt))
        with open(self.marker, "wb") as file:
            file.write(os.fsencode(start))

    def start(self) -> str:
        with open(self.marker, "rb") as file:
            return os.fsdecode(file.read())

    def packages_to_adapt(self) -> list[str]:
        with open(os.path.join(self.path, "adapt"), encoding="utf-8") as names:
            return names.read().split()

    def put_recording_plan(self, plan: RecordingPlan) -> None:
        with open(os.path.join(self.path, "plan"), "w", encoding="ascii") as file:
            json.dump(encode(plan), file)

    def recording_plan(self) -> RecordingPlan:
        with open(os.path.join(self.path, "plan"), encoding="ascii") as file:
            return decode(RecordingPlan, json.load(file))

    def live_mailbox(self, call: str, is_adapted: bool) -> Mailbox:
        """Return where the check of a call that `survey` could not save leaves its events."""
        return Mailbox(os.path.join(self.path, "live", call, "adapted" if is_adapted else "plain"))

    def mark_this_process(self) -> None:
        """Map the marker into memory. Like the watcher, a mapping is inherited by a fork and dropped by an exec."""
        if sys.platform != "linux":
            return
        import ctypes

        # `mmap.mmap` would keep a descriptor, which the program may close and reuse.
        map_file = ctypes.CDLL(None).mmap
        map_file.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
        with open(self.marker, "rb") as file:
            map_file(None, 1, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), 0)

    def emit(self, event: Event) -> None:
        """Append an event to this process's file. A failure is the command's to report, and never the program's."""
        try:
            with open(os.path.join(self.path, f"{os.getpid()}.jsonl"), "ab") as file:
                file.write(to_line(event))
        except OSError:
            with contextlib.suppress(OSError):  # a daemon may outlive the folder
                os.truncate(self.marker, 0)  # this needs no free space, no descriptor and no writable folder
