"""Checks a call that `survey` cannot save in forks of its own process, where its handles and addresses are valid."""

import contextlib
import dataclasses
import faulthandler
import functools
import os
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from .._torch.gpu import is_lost_in_this_fork
from ..model.events import BreakSeen, CheckerFailed, Died, Started, last
from ..model.mailbox import Mailbox
from ..model.request import AuditTask
from ..model.watch_folder import WatchFolder
from ..probes.target.calls import Call
from ..probes.target.describe import Describer, environment, find_roots

_LONGEST_TIMER = 1e8


def check_in_forks(folder: WatchFolder, name: str, function: Any, args: Any, kwargs: Any) -> None:
    """Check the call as it is and, if its graph breaks, once more with the package adapted."""
    seconds = min(folder.recording_plan().seconds, _LONGEST_TIMER)
    for is_adapted in (False, True):
        mailbox = folder.live_mailbox(name, is_adapted)
        os.makedirs(mailbox.folder, exist_ok=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about threads; should the child deadlock, its time runs out
            child = os.fork()
        if child == 0:
            check = functools.partial(_check, folder, mailbox, function, Call(args, kwargs), is_adapted)
            _run_and_exit(check, mailbox, seconds)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            mailbox.emit(Died(out_of_seconds=seconds) if status == -signal.SIGALRM else Died(status))
        if not last(mailbox.events(), BreakSeen):
            return


def _run_and_exit(check: Callable[[], None], mailbox: Mailbox, seconds: float) -> NoReturn:
    try:
        faulthandler.disable()
        for descriptor in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        with open(os.devnull, "w") as sink, contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink):
            check()
    except Exception as error:  # the command reports it
        mailbox.emit(CheckerFailed.while_loading(error))
    finally:
        os._exit(0)


def _check(folder: WatchFolder, mailbox: Mailbox, function: Any, call: Call, is_adapted: bool) -> None:
    if is_lost_in_this_fork():
        return
    # These load Dynamo, which the program itself must not get from us.
    from ..adapting import adapt
    from ..probes.audit.trials import audit
    from ..probes.trace import subject_for, trace

    plan = folder.recording_plan()
    torch.set_num_threads(1)  # the parent's pool has no threads here
    for package in (*plan.adapt, *[plan.package] * is_adapted):
        adapt(package)
    mailbox.emit(Started(environment()))
    describer = Describer(find_roots(folder.start())).checking_package(sys.modules[plan.package])
    subject = subject_for(function, getattr(function, "__name__", "call"), [call], describer, mailbox.emit)
    options = dataclasses.replace(plan.options, quick=plan.options.quick or is_adapted)
    if task := trace(subject, options, mailbox.emit, scratch=mailbox.folder):
        audit(subject, AuditTask(task.addresses), 0, options.dynamic, mailbox.emit)
