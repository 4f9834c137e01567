"""Collects the events of one machine's ranks in a shared folder. The last rank to finish takes it, and reports."""

import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..model.errors import UsageError
from ..model.events import Event, from_lines, to_line
from ..model.files import write_atomically
from ..model.watch_folder import WATCH_VARIABLE, WatchFolder

_ENDING = "ending"
_ARRIVAL_SECONDS = 10


@dataclass(frozen=True)
class Launch:
    """Describes our place among the processes that torchrun has started."""

    rank: int
    ranks_here: int
    machine: int
    machines: int

    @classmethod
    def current(cls) -> "Launch | None":
        values = [os.environ.get(name, "") for name in ("RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")]
        is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and all(value.isdecimal() for value in values)
        if not is_torchrun:
            return None
        launch = cls(*map(int, values))
        # A `run` that a rank's own program starts inherits torchrun's variables, but is not one of the ranks.
        is_nested = WATCH_VARIABLE in os.environ and (_shared_folder_path() / str(launch.rank)).exists()
        return None if is_nested else launch


@dataclass(frozen=True)
class Ran:
    """Holds the events of one run of the program."""

    rank: int | None
    processes: list[list[Event]]
    ending: list[Event]
    """These were seen from outside the program."""
    lost_events: bool

    @property
    def events(self) -> list[Event]:
        return [event for process in self.processes for event in process]


class RankFolder:
    def __init__(self, launch: Launch | None) -> None:
        self._launch = launch
        self._shared = _shared_folder() if launch else Path(tempfile.mkdtemp(prefix="compilecheck-"))
        self._folder = self._shared / str(launch.rank if launch else 0)
        self._folder.mkdir(exist_ok=True)
        self.own_folder = self._folder if launch else self._shared
        """No other rank needs this folder."""
        self.watch_folder = WatchFolder(str(self._folder))

    def leave(self, ending: Sequence[Event]) -> list[Ran] | None:
        """Store this rank's ending. Return all runs if it is last, and never wait: other programs may wait for it."""
        self._await_arrivals()
        write_atomically(self._folder / _ENDING, b"".join(map(to_line, ending)))
        taken = self._shared.with_name(f"{self._shared.name}-{os.getpid()}")
        try:
            if not all((folder / _ENDING).exists() for folder in self._shared.iterdir()):
                return None
            self._shared.rename(taken)
        except FileNotFoundError:  # another finished at the same moment
            return None
        try:
            return [self._read(folder) for folder in sorted(taken.iterdir(), key=lambda folder: int(folder.name))]
        finally:
            shutil.rmtree(taken, ignore_errors=True)

    def _await_arrivals(self) -> None:
        """Wait for all ranks to start. If we failed at once, torchrun would end a slower one before it could report."""
        deadline = time.monotonic() + _ARRIVAL_SECONDS
        while self._launch and len(os.listdir(self._shared)) < self._launch.ranks_here and time.monotonic() < deadline:
            time.sleep(0.05)

    def _read(self, folder: Path) -> Ran:
        processes = [_events(file) for file in sorted(folder.glob("*.jsonl"))]
        rank = int(folder.name) if self._launch else None
        return Ran(rank, processes, _events(folder / _ENDING), lost_events=not WatchFolder(str(folder)).start())


def _events(file: Path) -> list[Event]:
    return list(from_lines(file.read_bytes().splitlines()))


def _shared_folder_path() -> Path:
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # <logs>/<run>/attempt_<n>/<local rank>/error.json
        return Path(error_file).absolute().parent.parent / "compilecheck"
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    return Path(tempfile.gettempdir(), f"compilecheck-torchrun-{os.getppid()}-{attempt}")


def _shared_folder() -> Path:
    folder = _shared_folder_path()
    folder.mkdir(mode=0o700, exist_ok=True)
    if hasattr(os, "geteuid") and folder.lstat().st_uid != os.geteuid():
        raise UsageError(f"`{folder}`, where the ranks would meet, belongs to another user.")
    return folder
