"""Attaches the recorder to each process of a command under `compilecheck survey`."""

import atexit
import functools
import os
import sys
from typing import Any

from .._torch import kernel_calls
from ..model.events import PackageImported, Started, Unchecked
from ..model.watch_folder import WatchFolder
from ..probes.survey.hooks import Hooks
from ..probes.survey.recorder import Recorder
from ..probes.target.describe import environment, survives_fork


def start(path: str) -> Hooks:
    """Start recording, and return the import finder that wraps the package's functions."""
    folder = WatchFolder(path)
    plan = folder.recording_plan()
    folder.emit(Started(environment()))
    folder.emit(PackageImported(tuple(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))))
    atexit.register(_note_compiles, folder)
    return Hooks(plan.package, Recorder(plan, folder.emit, functools.partial(_check_live, folder)))


def _note_compiles(folder: WatchFolder) -> None:
    if kernel_calls.has_compiled():
        folder.emit(Unchecked("calls inside compiled code", "TORCHDYNAMO_DISABLE=1 lets them be recorded"))


def _check_live(folder: WatchFolder, name: str, function: Any, args: Any, kwargs: Any) -> None:
    if survives_fork():
        from .live_checks import check_in_forks

        check_in_forks(folder, name, function, args, kwargs)
