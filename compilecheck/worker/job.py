"""One job, from its mailbox to the end of the process."""

import atexit
import contextlib
import os
import sys
from typing import NoReturn

from ..model.errors import UsageError
from ..model.events import (
    CheckerFailed,
    Emit,
    Entered,
    Event,
    Finished,
    Phase,
    Refused,
    RootsFound,
    Started,
)
from ..model.mailbox import Mailbox
from ..model.request import Job
from ..model.targets import parse_reference
from ..probes import randomness
from ..probes.describe import Describer, find_roots
from ..probes.trace import environment, raised, trace
from . import last_words
from .inputs import choose_inputs
from .loading import UserCodeError, load_target


def run_and_exit(mailbox: Mailbox) -> NoReturn:
    worker = os.getpid()

    def emit(event: Event) -> None:
        if os.getpid() != worker:  # the target forked, and its child has returned into our code
            last_words.exit_at_once(0)
        mailbox.emit(event)

    try:
        last_words.record_in(mailbox.stack_file)
        job = mailbox.job()
        describer = Describer(find_roots(job.start))
        emit(Started(environment()))
        emit(RootsFound(describer.roots))
        try:
            _run(job, describer, emit, mailbox.folder)
        except UsageError as error:
            emit(Refused(str(error)))
        except UserCodeError as error:
            emit(raised(error.original, describer))
        except BaseException as error:
            emit(CheckerFailed(describer.failure(error)))
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        emit(Finished())
        atexit._run_exitfuncs()  # removes the target's temporary folders; the runner does not wait long
    finally:
        last_words.exit_at_once(0)


def _run(job: Job, describer: Describer, emit: Emit, scratch: str) -> None:
    randomness.seed()  # so that example inputs and initial weights repeat
    emit(Entered(Phase.IMPORT))
    loaded = load_target(parse_reference(job.target, job.start), job.start)
    emit(Entered(Phase.INPUTS))
    calls, chosen = choose_inputs(job, loaded)
    emit(chosen)
    trace(loaded.target, loaded.name, calls, job.options, describer, emit, cold=job.cold, scratch=scratch)
