"""Finds the processes that have loaded torch without the watcher, by reading /proc."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import psutil

from ..model.events import Unwatched
from ..model.watch_folder import WatchFolder

SCAN_SECONDS = 0.25
"""Importing torch and Dynamo takes several times as long, so a process that compiles is not missed."""
_TORCH = b"/libtorch_python."
_ISA_LIBRARY = re.compile(r'cdll\.LoadLibrary\(".*/c[a-z0-9]{51}[.\w]*"\)')
"""Inductor names what it builds by a hash."""
_OPTIONS_WITH_A_VALUE = ("-W", "-X", "--check-hash-based-pycs")


class Scanner:
    def __init__(self, folder: WatchFolder) -> None:
        self._marker = os.fsencode(os.path.realpath(folder.marker)).replace(b"\n", rb"\012")
        self._settled: set[tuple[psutil.Process, int]] = set()
        """These have loaded torch. An exec keeps the process, so its arguments and environment are part of the key."""

    def scan(self, processes: Iterable[psutil.Process]) -> Iterator[Unwatched]:
        """Yield each process once, when it is first seen to be unwatched."""
        for process in processes:
            try:
                unwatched = self._examine(process)
            except OSError:  # it has ended, or this system has no /proc
                continue
            if unwatched:
                yield unwatched

    def _examine(self, process: psutil.Process) -> Unwatched | None:
        folder = Path("/proc", str(process.pid))
        command = (folder / "cmdline").read_bytes()
        key = (process, hash((command, (folder / "environ").read_bytes())))
        if key in self._settled or _TORCH not in (maps := (folder / "maps").read_bytes()):
            return None
        # A listing is cut short if the process exits or calls exec meanwhile, and then the next one lacks torch.
        if self._marker not in maps and _TORCH not in (folder / "maps").read_bytes():
            return None
        self._settled.add(key)
        arguments = os.fsdecode(command).rstrip("\0").split("\0")
        return None if self._marker in maps or _is_torchs_helper(arguments) else Unwatched(_short_name(arguments))


def _is_torchs_helper(arguments: Sequence[str]) -> bool:
    """Return whether this is a compile or autotuning worker or an ISA test, whose PYTHONPATH inductor replaces."""
    script = " ".join(arguments[1:3])
    is_isa_test = script.startswith("-c ") and "from ctypes import cdll" in script and _ISA_LIBRARY.search(script)
    return bool(is_isa_test) or "/torch/_inductor/" in script


def _short_name(arguments: Sequence[str]) -> str:
    """Return the command up to its script or module. Its arguments may hold secrets, and reports get published."""
    words, rest = [os.path.basename(arguments[0])], iter(arguments[1:])
    for word in rest:
        if word.startswith("-c"):
            return " ".join([*words, "-c ..."])
        words.append(word)
        if word in _OPTIONS_WITH_A_VALUE:
            words.append(next(rest, ""))
        elif not word.startswith("-") or (word.startswith("-m") and word != "-m"):
            break
        elif word.endswith("c") and not word.startswith("--"):  # such as -Ic
            return " ".join([*words, "..."])
    return " ".join(words)
