"""Measures and kills a process together with its descendants."""

import contextlib
import ctypes
import os
import sys

import psutil

_DEFAULT_MEMORY_SHARE = 0.9
_PR_SET_CHILD_SUBREAPER = 36


def default_memory_limit() -> int:
    """Return most of the free memory, so that a runaway target is stopped before the machine starts swapping."""
    return int(psutil.virtual_memory().available * _DEFAULT_MEMORY_SHARE)


def family(pid: int) -> list[psutil.Process]:
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def uses_more_than(processes: list[psutil.Process], limit: int) -> bool:
    # Resident size is cheap to read, but counts the pages that forked processes share once for each.
    return _total(processes, exact=False) > limit and _total(processes, exact=True) > limit


def _total(processes: list[psutil.Process], *, exact: bool) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            memory = process.memory_full_info() if exact else process.memory_info()
            total += getattr(memory, "pss", memory.rss)
    return total


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def is_stopped(pid: int) -> bool:
    return _status(pid) == psutil.STATUS_STOPPED


def _status(pid: int) -> str:
    try:
        return psutil.Process(pid).status()
    except psutil.Error:
        return psutil.STATUS_DEAD


class NewDescendants:
    """Tracks the processes started beneath us from now on, including those whose parent has ended."""

    def __init__(self) -> None:
        if sys.platform == "linux":  # orphans then become our children, even those that started a session of their own
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._earlier = set(family(os.getpid()))

    def living(self, program: int) -> list[psutil.Process]:
        """Return the living descendants, and reap ended orphans. The program's status is left for its starter."""
        members = [process for process in family(os.getpid()) if process not in self._earlier]
        ended = [process for process in members if _status(process.pid) == psutil.STATUS_ZOMBIE]
        for process in ended:
            if process.pid != program:
                with contextlib.suppress(ChildProcessError):  # its own parent is still there to do so
                    os.waitpid(process.pid, os.WNOHANG)
        return [process for process in members if process not in ended]

    def kill(self, program: int) -> None:
        """Kill the descendants until no new one is found, since one may fork while the others are being killed."""
        killed: set[psutil.Process] = set()
        while found := [process for process in self.living(program) if process not in killed]:
            kill(found)
            killed.update(found)
