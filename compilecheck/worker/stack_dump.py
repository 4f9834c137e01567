"""Dumps the Python stack of a process, however it ends."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
from typing import NoReturn

exit_at_once = os._exit


def record_in(path: str) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    worker = os.getpid()
    faulthandler.enable(descriptor, all_threads=True)

    def exit_with_stack(status: int) -> NoReturn:
        if os.getpid() == worker:  # multiprocessing's children end this way too
            faulthandler.dump_traceback(descriptor, all_threads=True)
        exit_at_once(status)

    os._exit = exit_with_stack
    if sys.platform == "win32":
        return
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would be gigabytes, in the user's folder
    # The runner sends this before it ends us. The handler needs no GIL, so it works in a hung C call.
    faulthandler.register(signal.SIGUSR1, descriptor, all_threads=True)
    with contextlib.suppress(AttributeError):  # C's `exit()` runs nothing of Python's, but can raise a signal
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["raise"], ctypes.c_void_p(signal.SIGUSR1), None)
