"""Reports pytest's descendants that load torch. It is a process, as pytest cannot look during a blocking test."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ..model.events import Event, from_lines
from ..model.watch_folder import WatchFolder


class ChildScanner:
    """Runs the scanner in a process that is not our child, so a test that waits for children sees only its own."""

    def __init__(self, start: Path) -> None:
        self.folder = WatchFolder(tempfile.mkdtemp(prefix="compilecheck-"))
        self._bytes_read: dict[str, int] = {}
        try:
            self.folder.prepare(str(start))
            self.folder.mark_this_process()
            if sys.platform == "linux":
                _start(self.folder)
        except BaseException:
            self.close()
            raise

    def new_events(self) -> list[Event]:
        """Return what the scanner and our own forks have written since the last call."""
        events: list[Event] = []
        with contextlib.suppress(OSError):  # a test may have put a fake file system in place
            for entry in list(os.scandir(self.folder.path)):
                offset = self._bytes_read.get(entry.name, 0)
                if entry.name.endswith(".jsonl") and entry.stat().st_size > offset:
                    with open(entry.path, "rb") as file:
                        file.seek(offset)
                        lines = [line for line in file if line.endswith(b"\n")]
                    self._bytes_read[entry.name] = offset + sum(map(len, lines))
                    events += from_lines(lines)
        return events

    def close(self) -> None:
        shutil.rmtree(self.folder.path, ignore_errors=True)


def _start(folder: WatchFolder) -> None:
    """Start the scanner's process, and return once it is scanning."""
    subprocess.run(
        [sys.executable, "-m", __name__, str(os.getpid()), folder.path],
        cwd=Path(__file__).parents[2],  # in the project, a file could hide one of our modules
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        check=True,
    )


def _scan(pid: int, folder: WatchFolder) -> None:
    import psutil

    from . import processes
    from .unwatched import SCAN_SECONDS, Scanner

    watched, scanner = psutil.Process(pid), Scanner(folder)
    if os.fork():
        os._exit(0)
    while watched.is_running() and os.path.exists(folder.marker):
        for event in scanner.scan(processes.family(pid)[1:]):
            folder.emit(event)
        time.sleep(SCAN_SECONDS)
    shutil.rmtree(folder.path, ignore_errors=True)  # pytest may have been killed


if __name__ == "__main__":
    _scan(int(sys.argv[1]), WatchFolder(sys.argv[2]))
