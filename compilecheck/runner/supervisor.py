"""Runs jobs in a worker, one after another."""

import contextlib
import json
import logging
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from types import TracebackType

import psutil

from ..model import events
from ..model.env_checks import EnvCheck
from ..model.errors import UsageError
from ..model.events import AuditBegun, Died, Emit, Event, Exited, Finished, RootsFound, Spawned, last
from ..model.mailbox import Mailbox
from ..model.request import Job, Limits
from . import processes
from .output import OutputTail, parse_dump
from .trials import trial_timeout

_BOOT = Path(__file__).parent.parent / "worker" / "boot.py"
_POLL_SECONDS = 0.02
_FAMILY_REFRESH_SECONDS = 0.5
_STARTUP_SECONDS = 300.0
"""A worker has this long to import torch, which is not charged to the first target."""
_GRACE_SECONDS = 2.0

_log = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self,
        python: str,
        backends: Sequence[str],
        limits: Limits,
        *,
        fork: bool = sys.platform == "linux",
        variables: Mapping[str, str] = os.environ,
        is_timed: bool = False,
    ) -> None:
        """Prepare a worker that runs jobs or, if there are no backends, environment checks."""
        # OpenMP's threads spin while they wait. On busy cores, that makes the audit's small operations far slower.
        self._variables = variables if is_timed else {"OMP_WAIT_POLICY": "PASSIVE", **variables}
        self._command = [python, "-u", str(_BOOT), "fork" if fork else "spawn", *backends]
        self._seconds = limits.seconds
        self._memory = limits.memory or processes.default_memory_limit()
        self._server: subprocess.Popen[bytes] | None = None
        self._family: list[psutil.Process] = []
        self._has_spawned = self._is_cancelled = False

    def __enter__(self) -> "Supervisor":
        self._folder = tempfile.TemporaryDirectory(prefix="compilecheck-", ignore_cleanup_errors=True)
        self._output = OutputTail()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._stop_server()
        os.close(self._output.sink)
        self._folder.cleanup()

    def cancel(self) -> None:
        """Make a `run` in another thread raise `CancelledError`."""
        self._is_cancelled = True

    def run(self, job: Job | EnvCheck, on_event: Emit = lambda event: None, seconds: float = math.inf) -> list[Event]:
        """Run the job and return its events, with a `Died` if it did not finish. `seconds` can lower the limit."""
        _log.debug("Starting %s", job)
        mailbox = Mailbox(tempfile.mkdtemp(dir=self._folder.name))
        mailbox.put_job(job)
        Path(mailbox.events_file).touch()
        server = self._server = self._server or self._start_server()
        assert server.stdin
        with contextlib.suppress(BrokenPipeError):  # it has died already, which is noticed below
            server.stdin.write(json.dumps(mailbox.folder).encode() + b"\n")

        seen: list[Event] = []
        died = self._watch(server, mailbox, seen, on_event, min(seconds, self._seconds))
        if not last(seen, Exited):  # it does not fork, or it is gone
            self._stop_server()
        if not last(seen, Finished):
            roots = last(seen, RootsFound)
            dump = Path(mailbox.stack_file)
            stack = parse_dump(dump.read_text(errors="replace"), roots.roots) if roots and dump.exists() else ()
            seen.append(Died(died.status, died.out_of_seconds, died.out_of_memory, stack))
        return [*seen, self._output.take()]

    def _watch(
        self, server: subprocess.Popen[bytes], mailbox: Mailbox, seen: list[Event], on_event: Emit, seconds: float
    ) -> Died:
        began = time.monotonic()
        deadline, refreshed = began + _STARTUP_SECONDS, 0.0
        worker, overrun, unfinished = server.pid, None, b""
        with open(mailbox.events_file, "rb") as channel:
            while not self._is_cancelled:
                status = server.poll()  # before reading, so that nothing written before its end is missed
                *lines, unfinished = (unfinished + channel.read()).split(b"\n")
                for event in events.from_lines(lines):
                    _log.debug("%.400s", event)
                    seen.append(event)
                    on_event(event)
                    if isinstance(event, Spawned):
                        worker, deadline, refreshed = event.pid, time.monotonic() + seconds, 0.0
                        self._has_spawned = True
                    elif isinstance(event, AuditBegun):
                        now = time.monotonic()
                        seconds = max(round(min(trial_timeout(now - began), deadline - now), 0), 1)
                        deadline = now + seconds
                    elif isinstance(event, Finished):
                        deadline = time.monotonic() + _GRACE_SECONDS
                    elif isinstance(event, Exited):
                        status = event.status
                if status is not None:
                    return overrun or Died(status)

                now = time.monotonic()
                if now > refreshed + _FAMILY_REFRESH_SECONDS:
                    self._family, refreshed = processes.family(worker), now
                if overrun and now > deadline:
                    return overrun  # the server did not notice, or cannot reap it
                if now > deadline:
                    overrun = Died(out_of_seconds=seconds if last(seen, Spawned) else _STARTUP_SECONDS)
                elif not overrun and processes.uses_more_than(self._family, self._memory):
                    overrun = Died(out_of_memory=self._memory)
                else:
                    time.sleep(_POLL_SECONDS)
                    continue
                self._end(worker, mailbox)
                deadline = time.monotonic() + 5 * _GRACE_SECONDS
        raise CancelledError

    def _end(self, worker: int, mailbox: Mailbox) -> None:
        self._family = processes.family(worker)
        if sys.platform != "win32" and os.path.exists(mailbox.stack_file):
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker, signal.SIGUSR1)  # it answers with its stack
            size, deadline = 0, time.monotonic() + 0.5
            while time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                earlier, size = size, os.path.getsize(mailbox.stack_file)
                if size and size == earlier:
                    break
        processes.kill(self._family)

    def _start_server(self) -> subprocess.Popen[bytes]:
        # As in an activated environment, tools such as ninja are found beside the interpreter.
        path = os.pathsep.join(filter(None, (os.environ.get("PATH"), os.path.dirname(self._command[0]))))
        try:
            return subprocess.Popen(
                self._command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=self._output.sink,
                stderr=self._output.sink,
                env={**self._variables, "PATH": path, "PYTHONIOENCODING": "utf-8:backslashreplace"},
                start_new_session=True,  # Ctrl-C is for us; we then end it in good order
            )
        except OSError as error:
            raise UsageError(f"cannot run `{self._command[0]}`: {error.strerror}.") from None

    def _stop_server(self) -> None:
        server, self._server = self._server, None
        if server is None:
            return
        assert server.stdin
        to_kill = [*processes.family(server.pid), *self._family]
        server.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            # Once it has started a job, it may know of orphans that we do not.
            server.wait(_GRACE_SECONDS if self._has_spawned else 0)
        processes.kill(to_kill)
        if sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(server.pid, signal.SIGKILL)
        server.wait()
