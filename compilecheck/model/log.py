"""Logs the errors that an experiment expects, so that `-vv` shows each one."""

import contextlib
import logging
import traceback
from collections.abc import Callable, Iterator

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def may_raise(what: str) -> Iterator[None]:
    """Leave the block if it raises, and log the error. The block runs code that may refuse in any way."""
    try:
        yield
    except Exception as error:
        log_error(what, error)


def log_error(what: str, error: Exception) -> None:
    if _log.getEffectiveLevel() <= logging.DEBUG:  # `debug` would do nothing while torch's logs are silenced
        without_stacks = traceback.TracebackException.from_exception(error, limit=0)
        summary = "".join(without_stacks.format_exception_only()).strip()
        _log.handle(_log.makeRecord(_log.name, logging.DEBUG, __file__, 0, "%s raised %s", (what, summary), None))


class _Forwarder(logging.Handler):
    """Hands each message to a function."""

    def __init__(self, forward: Callable[[str], None]) -> None:
        super().__init__()
        self._forward = forward

    def emit(self, record: logging.LogRecord) -> None:
        self._forward(self.format(record))


def forward_log(forward: Callable[[str], None]) -> None:
    """Send the package's whole log to the function, and not to any handler that the target sets up."""
    logger = logging.getLogger(__name__.partition(".")[0])
    logger.setLevel(logging.DEBUG)
    logger.propagate, logger.handlers = False, [_Forwarder(forward)]
