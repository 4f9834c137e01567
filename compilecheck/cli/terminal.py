"""Where reports and progress go."""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from ..model.errors import UsageError

_WIDEST = 120


def is_fancy(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def width() -> int:
    return min(shutil.get_terminal_size().columns, _WIDEST)


def require_writable(output: Path | None) -> None:
    """Asked before the work, so that its result is not lost afterwards."""
    if output is None:
        return
    if output.is_dir():
        raise UsageError(f"--output: `{output}` is a folder.")
    if output.suffix.lower() in (".py", ".pt") and output.exists():
        raise UsageError(f"--output: `{output}` looks like one of the inputs, and would be overwritten.")
    if not output.parent.is_dir():
        raise UsageError(f"--output: there is no folder `{output.parent}`.")
    if not os.access(output if output.exists() else output.parent, os.W_OK):
        raise UsageError(f"--output: `{output}` cannot be written.")


def deliver(text: str, output: Path | None = None) -> None:
    if output:
        try:
            output.write_text(text, encoding="utf-8")
            return
        except OSError as error:
            deliver(text)
            raise UsageError(f"--output: cannot write `{output}`: {error.strerror}. The report is above.") from None
    encoding = sys.stdout.encoding or "utf-8"
    try:
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough; the exit status still stands
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextlib.contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """A spinner on standard error if that is a terminal, and otherwise nothing."""
    if not is_fancy(sys.stderr):
        yield lambda text: None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("") as status:
        yield lambda text: status.update(Text(text))
