"""Passes the signals that the command receives on to the program that it runs."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import processes

_IS_POSIX = os.name == "posix"


def _named(*names: str) -> frozenset[int]:
    return frozenset(getattr(signal, name) for name in names if hasattr(signal, name))


_INTERRUPTING = _named("SIGINT", "SIGTERM", "SIGHUP")
_SUSPENDING = _named("SIGTSTP", "SIGTTIN", "SIGTTOU")
_NOT_PASSED_ON = _named("SIGKILL", "SIGSTOP", "SIGCHLD")
_SENDER_SECONDS = 0.05
"""A job scheduler signals a job's processes one by one, and is given this long to reach the signal listener."""
_MATCH_SECONDS = 0.5
"""After this long, a signal that only the listener received is no longer matched with one that we receive."""


class HeldSignals:
    """Holds signals for the program. They are blocked and not handled, so the program inherits what is ignored."""

    def __init__(self) -> None:
        self.interrupting = {number for number in _INTERRUPTING if signal.getsignal(number) is not signal.SIG_IGN}
        self._held = set(signal.valid_signals()) - _NOT_PASSED_ON
        self._from_console: list[int] = []

    def __enter__(self) -> "HeldSignals":
        if _IS_POSIX:
            self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._held)
        else:
            self._handler = signal.signal(signal.SIGINT, lambda number, frame: self._from_console.append(number))
        return self

    def __exit__(self, *_: object) -> None:
        if _IS_POSIX:
            self.take()
            self.unblock()
        else:
            signal.signal(signal.SIGINT, self._handler)

    def unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def take(self, program: int | None = None) -> list[int]:
        """Return the signals that have come, except those that the program itself sent to its parent or its group."""
        numbers, self._from_console = self._from_console, []
        while _IS_POSIX and (pending := signal.sigpending() & self._held):
            if sys.platform != "linux":
                numbers.append(signal.sigwait(pending))
            elif (sent := signal.sigtimedwait(pending, 0)) and sent.si_pid not in (program, os.getpid()):
                numbers.append(sent.si_signo)
        return numbers


class Relay:
    """Passes on each signal that the program has not been sent itself, and stops along with a suspended program."""

    def __init__(self, signals: HeldSignals, signal_listener: subprocess.Popen[bytes] | None) -> None:
        self._signals, self._listener = signals, signal_listener
        self._sent_to_group: list[tuple[int, float]] = []
        self._suspended_by: int | None = None

    def discard_group_signals(self) -> None:
        """Discard the signals sent to the group so far. Call this just before the program starts, as it missed them."""
        self._ask_listener()

    def pass_on(self, program: subprocess.Popen[bytes]) -> list[int]:
        """Return the signals that have come since the last call."""
        now = time.monotonic()
        numbers = self._signals.take(program.pid)
        if not _IS_POSIX or program.returncode is not None:  # a Windows console tells every process
            return numbers
        if numbers:
            time.sleep(_SENDER_SECONDS)
        self._sent_to_group += [(number, time.monotonic()) for number in self._ask_listener()]
        for number in numbers:
            if not (self._was_sent_to_group(number) and _is_in_our_group(program.pid)):
                program.send_signal(number)
            if number in _SUSPENDING or number == signal.SIGCONT:
                self._suspended_by = number if number in _SUSPENDING else None
        self._sent_to_group = [(number, when) for number, when in self._sent_to_group if now - when < _MATCH_SECONDS]
        if self._suspended_by and processes.is_stopped(program.pid) and signal.SIGCONT not in signal.sigpending():
            _suspend(self._suspended_by)  # the shell waits for us to stop, not for the program
            self._suspended_by = None
        return numbers

    def _was_sent_to_group(self, number: int) -> bool:
        match = next((sent for sent in self._sent_to_group if sent[0] == number), None)
        if match:
            self._sent_to_group.remove(match)
        return match is not None

    def _ask_listener(self) -> list[int]:
        if not (self._listener and self._listener.stdin and self._listener.stdout):
            return []
        with contextlib.suppress(BrokenPipeError):  # it has been killed
            self._listener.stdin.write(b"?")
        return [int(word) for word in self._listener.stdout.readline().split()]


@contextlib.contextmanager
def relay_for(command: Sequence[str], signals: HeldSignals) -> Iterator[Relay]:
    if not _IS_POSIX:
        yield Relay(signals, None)
        return
    # With the program's arguments and no path of ours, `pkill -f` picks the signal listener when it picks the program.
    arguments = [sys.executable, "-I", "-S", "signal_listener.py", *command[1:]]
    pipe, folder = subprocess.PIPE, Path(__file__).parent
    with subprocess.Popen(arguments, cwd=folder, stdin=pipe, stdout=pipe, bufsize=0) as signal_listener:
        try:
            yield Relay(signals, signal_listener)
        finally:
            signal_listener.kill()


def _is_in_our_group(pid: int) -> bool:
    try:
        return os.getpgid(pid) == os.getpgrp()
    except ProcessLookupError:
        return False


def _suspend(number: int) -> None:
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
