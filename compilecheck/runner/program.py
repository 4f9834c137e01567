"""Runs a user's program as the shell would, with its terminal, its streams and its signals."""

import contextlib
import math
import os
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from ..model.events import Died, Event, Exited, Interrupted
from ..model.recorded import SURVEY_VARIABLE
from ..model.request import Limits
from ..model.watch_folder import WATCH_VARIABLE, WatchFolder
from . import processes
from .cleaner import Cleaner
from .signals import HeldSignals, relay_for
from .unwatched import SCAN_SECONDS, Scanner

_STARTUP = Path(__file__).parent.parent / "worker" / "startup"
_POLL_SECONDS = 0.1
_STANDARD_ERROR = 2


def run_watched(
    command: Sequence[str],
    folder: WatchFolder,
    limits: Limits,
    signals: HeldSignals,
    cleaner: Cleaner,
    grace: float,
    surveyed: str | None = None,
) -> list[Event]:
    """Run the program, and return the events seen from outside. Its Python processes write theirs into `folder`.

    It is killed if it is still there `grace` seconds after it was told to stop.
    """
    scanner, events = Scanner(folder), list[Event]()
    with relay_for(command, signals) as relay:
        descendants = processes.NewDescendants()
        relay.discard_group_signals()
        program = _started(command, folder, signals, surveyed)
        cleaner.guard(program.pid)
        began = scanned = time.monotonic()
        kill_at = math.inf
        while True:
            has_ended = _has_ended(program)
            for number in relay.pass_on(program):
                if number in signals.interrupting:
                    events.append(Interrupted(number))
                    kill_at = min(kill_at, time.monotonic() + grace)
            now = time.monotonic()
            if has_ended or now - scanned > SCAN_SECONDS:
                scanned, family = now, descendants.living(program.pid)
                events += scanner.scan(family)
                if not has_ended and limits.memory and processes.uses_more_than(family, limits.memory):
                    events.append(Died(out_of_memory=limits.memory))
                    kill_at = now
            if has_ended:
                cleaner.guard(None)
                return [*events, Exited(program.returncode)]
            if now - began > limits.seconds:
                events.append(Died(out_of_seconds=limits.seconds))
                kill_at = now
            if now >= kill_at:
                descendants.kill(program.pid)
                program.wait()


def _started(
    command: Sequence[str], folder: WatchFolder, signals: HeldSignals, surveyed: str | None
) -> subprocess.Popen[bytes]:
    search_path = os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH"))))
    variables = {**os.environ, "PYTHONPATH": search_path, WATCH_VARIABLE: folder.path}
    variables.pop(SURVEY_VARIABLE, None)
    if surveyed:  # the fast path of our own ops would pass the recorder by
        variables |= {SURVEY_VARIABLE: surveyed, "COMPILECHECK_FAST_PATH": "0"}
    output = _STANDARD_ERROR if surveyed else None  # there, standard output is for the report
    unblock = signals.unblock if os.name == "posix" else None
    return subprocess.Popen(command, env=variables, stdout=output, close_fds=False, preexec_fn=unblock)


def _has_ended(process: subprocess.Popen[bytes]) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_POLL_SECONDS)
    return process.returncode is not None
