"""Attaches the watcher to each process of a program under `compilecheck run`."""

import atexit
import os
import sys
from collections.abc import Callable

from .._torch.dynamo_import import when_dynamo_loads
from ..model.events import CheckerFailed, Compiled, Event, Started
from ..model.recorded import SURVEY_VARIABLE
from ..model.watch_folder import WatchFolder


def start(path: str) -> None:
    folder = WatchFolder(path)
    if SURVEY_VARIABLE not in os.environ:
        when_dynamo_loads(_Watcher(folder, folder.start()).attach)
    folder.mark_this_process()


class _Watcher:
    def __init__(self, folder: WatchFolder, start: str) -> None:
        self._folder, self._start = folder, start
        self._introduced: int | None = None
        self._flush_counts: Callable[[], None] = lambda: None

    def emit(self, event: Event) -> None:
        # By the first compile a process knows its rank, and a forked one is told from its parent.
        if isinstance(event, Compiled) and self._introduced != os.getpid():
            from ..probes.target.adapted import take_adapted
            from ..probes.target.describe import environment, rank

            self._introduced = os.getpid()
            self.emit(Started(environment(), rank()))
            self.emit(take_adapted())
            if multiprocessing := sys.modules.get("multiprocessing.util"):  # its forked children skip `atexit`
                multiprocessing.Finalize(None, self._flush, exitpriority=0)
        self._folder.emit(event)

    def _flush(self) -> None:
        from ..probes.target.adapted import take_adapted

        self._flush_counts()
        self.emit(take_adapted())

    def attach(self) -> None:
        try:
            from ..adapting import adapt_by_name
            from ..probes.watch.recording import Recording

            for package in self._folder.packages_to_adapt():
                adapt_by_name(package)
            self._flush_counts = Recording(self._start).begin(self.emit).flush
            atexit.register(self._flush)
        except Exception as error:  # it must not become the program's
            self.emit(CheckerFailed.while_loading(error))
