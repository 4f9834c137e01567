"""Measuring and ending a process together with its descendants."""

import contextlib

import psutil

_DEFAULT_MEMORY_SHARE = 0.9


def default_memory_limit() -> int:
    """Most of what is free, so that a runaway target is stopped before the machine starts swapping."""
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
