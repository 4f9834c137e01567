"""Runs part of a check in a child of the caller's process, which may then crash without harm."""

import contextlib
import faulthandler
import os
import pickle
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from ..model.events import CheckerFailed, Died, Emit, Event, Finished, TrialsEnded, Unchecked, last
from ..model.mailbox import Mailbox

_POLL_SECONDS = 0.005


def run_forked(work: Callable[[Emit], None], seconds: float) -> list[Event]:
    with tempfile.TemporaryDirectory(prefix="compilecheck-") as folder:
        mailbox = Mailbox(folder)
        Path(mailbox.events_file).touch()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about threads; should the child deadlock, its time runs out
            child = os.fork()
        if child == 0:
            _work_and_exit(work, mailbox)
        return _events_of(child, mailbox, seconds)


def run_spawned(pickled_work: bytes, seconds: float) -> list[Event]:
    """Run the work in a new interpreter, which unlike a fork can start CUDA again."""
    with tempfile.TemporaryDirectory(prefix="compilecheck-") as folder:
        mailbox = Mailbox(folder)
        Path(mailbox.events_file).touch()
        Path(folder, "work").write_bytes(pickled_work)
        script = (
            f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import load_and_work; load_and_work(sys.argv[1])"
        )
        child = os.posix_spawn(sys.executable, [sys.executable, "-c", script, folder, *map(str, sys.path)], os.environ)
        return _events_of(child, mailbox, seconds)


def load_and_work(folder: str) -> NoReturn:
    def work(emit: Emit) -> None:
        try:
            loaded = pickle.loads(Path(folder, "work").read_bytes())  # the parent has just written it
        except Exception as error:  # importing the target's module again may raise anything
            emit(Unchecked("variations that could corrupt memory", f"a new process cannot load the target: {error}"))
            emit(TrialsEnded())
        else:
            loaded(emit)

    _work_and_exit(work, Mailbox(folder))


def _events_of(child: int, mailbox: Mailbox, seconds: float) -> list[Event]:
    died = _wait(child, seconds)
    events = mailbox.events()
    return events if last(events, Finished) else [*events, died]


def _work_and_exit(work: Callable[[Emit], None], mailbox: Mailbox) -> NoReturn:
    try:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        for descriptor in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        with open(os.devnull, "w") as sink, contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink):
            work(mailbox.emit)
        mailbox.emit(Finished())
    except Exception as error:  # the parent reports it
        mailbox.emit(CheckerFailed.while_loading(error))
    finally:
        os._exit(0)


def _wait(child: int, seconds: float) -> Died:
    deadline, ended = time.monotonic() + seconds, 0
    try:
        while time.monotonic() < deadline:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                return Died(os.waitstatus_to_exitcode(status))
            time.sleep(_POLL_SECONDS)
        return Died(out_of_seconds=seconds)
    finally:
        if not ended:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
