"""Imports torch once, then forks a fresh process for each job.

Jobs arrive on standard input, a mailbox folder per line. When that closes, for whatever reason the
command ended, everything started from here is ended too.
"""

import atexit
import contextlib
import ctypes
import gc
import json
import os
import select
import signal
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import BinaryIO, NoReturn

from ..model.errors import UsageError
from ..model.events import Emit, Event, Exited, Finished, Spawned
from ..model.log import may_raise
from ..model.mailbox import Mailbox
from . import stack_dump

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.01
_FEW_JOBS = 3
"""One `trace` takes no more. A worker that gets more will probably compile many times."""


def serve(arguments: Sequence[str]) -> NoReturn:
    way, *backends = arguments  # with no backend, the jobs are environment checks
    requests = os.fdopen(os.dup(0), "rb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # targets get no input

    gc.disable()  # importing torch makes a million objects, and none of them is garbage
    try:
        from .._torch import preload, version

        if backends:
            version.require_supported()
            preload.preload(backends)
            from .job import run
        else:
            from ..probes.env_checks import run
    except UsageError as error:
        sys.exit(str(error))
    gc.freeze()
    gc.enable()
    for finalizer in weakref.finalize._registry:  # type: ignore[attr-defined]
        finalizer.atexit = False  # each job would otherwise unregister all of torch's own ops as it exits

    forks = way == "fork" and preload.can_fork()
    if forks:  # orphans then become our children, even those that started a session of their own
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for served, line in enumerate(requests):
        if served == _FEW_JOBS and "inductor" in backends:
            preload.prepare_inductor()
            gc.freeze()
        mailbox = Mailbox(json.loads(line))
        child = os.fork() if forks else 0
        if child == 0:
            requests.close()
            if forks:
                os.setpgid(0, 0)
            mailbox.emit(Spawned(os.getpid()))
            _run_and_exit(run, mailbox)
        status = _wait(child, requests)
        _end_descendants()
        if status is not None:
            mailbox.emit(Exited(status))
    os._exit(0)


def _run_and_exit(run: Callable[[Mailbox, Emit], None], mailbox: Mailbox) -> NoReturn:
    worker = os.getpid()

    def emit(event: Event) -> None:
        if os.getpid() != worker:  # the target forked, and its child has returned into our code
            stack_dump.exit_at_once(0)
        mailbox.emit(event)

    try:
        stack_dump.record_in(mailbox.stack_file)
        run(mailbox, emit)
        for stream in (sys.stdout, sys.stderr):
            with may_raise("Flushing a stream"):  # the target may have closed or replaced it
                stream.flush()
        emit(Finished())
        atexit._run_exitfuncs()  # removes the target's temporary folders; the runner does not wait long
    finally:
        stack_dump.exit_at_once(0)


def _wait(child: int, requests: BinaryIO) -> int | None:
    """Return the child's exit status, or `None` if the command went away first."""
    while not select.select([requests], [], [], _POLL_SECONDS)[0]:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
    return None


def _end_descendants() -> None:
    # Each round's orphans are the next round's children.
    while children := _children():
        for pid in children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)


def _children() -> list[int]:
    children = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(name))
    return children
