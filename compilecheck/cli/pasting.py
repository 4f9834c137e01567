"""Reads pasted text from a file or from standard input."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from ..environment import pasted
from ..model.errors import UsageError
from ..model.files import require_within


def name_of(source: str) -> str:
    return "standard input" if source == "-" else source


@contextlib.contextmanager
def opened(source: str, limit: int, output: Path | None) -> Iterator[Iterator[str]]:
    with _stream(source) as stream:
        status = os.fstat(stream.fileno())
        if output and output.is_file() and os.path.samestat(status, output.stat()):
            raise UsageError(f"--output: `{output}` is the input, and would be overwritten.")
        require_within(status.st_size, name_of(source), limit)
        with contextlib.closing(pasted.chunks(stream, name_of(source), limit)) as chunks:
            yield chunks


def _stream(source: str) -> io.BufferedReader:
    if source == "-" and sys.stdin and sys.stdin.isatty():
        print(f"Paste the text, then press {'Ctrl-Z and Enter' if os.name == 'nt' else 'Ctrl-D'}.", file=sys.stderr)
    try:
        return open(0 if source == "-" else os.path.expanduser(source), "rb", closefd=source != "-")
    except OSError as error:
        raise UsageError(f"cannot read `{name_of(source)}`: {error.strerror}.") from None
