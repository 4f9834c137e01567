"""Asks programs and the dynamic linker about the machine."""

import glob
import os
import subprocess
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_TIMEOUT_SECONDS = 20


class Answer(NamedTuple):
    text: str
    trouble: str | None
    """This continues a sentence whose subject is the program, such as "exits with status 1"."""


def ask(command: Sequence[str]) -> Answer:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return Answer("", f"gives no answer in {_TIMEOUT_SECONDS} s")
    except OSError as error:
        return Answer("", f"cannot be run: {error.strerror}")
    text, complaint = (output.decode(errors="replace").strip() for output in (done.stdout, done.stderr))
    if done.returncode == 0:
        return Answer(text or complaint, None)
    last_line = (complaint or text).rpartition("\n")[2][:200]
    return Answer(text, f"exits with status {done.returncode}{': ' if last_line else ''}{last_line}")


def find_library(name: str, first: Iterable[str] = ()) -> str | None:
    """Find a file whose name starts with `name` in the given folders, LD_LIBRARY_PATH or the linker's cache."""
    for folder in filter(None, (*first, *os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))):
        for path in filter(os.path.exists, sorted(glob.glob(os.path.join(glob.escape(folder), f"{name}*")))):
            return path
    rows = ask(["/sbin/ldconfig", "-p"]).text.splitlines()
    return next((row.rpartition("=> ")[2] for row in rows if row.strip().startswith(name)), None)
