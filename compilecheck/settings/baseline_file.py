"""Reads and writes the baseline file, and locks it for an update."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from ..model.codec import encode
from ..model.errors import UsageError
from ..model.files import read_text, write_atomically
from ..model.report import BaselineEntry
from .policy import known_rule

VERSION = 1
LARGEST_BASELINE = 64 * 2**20
_LOCK_SECONDS = 120


class _Document(msgspec.Struct):
    entries: list[BaselineEntry]


def read(path: Path) -> list[BaselineEntry]:
    text = read_text(path, LARGEST_BASELINE)
    try:
        return _entries(json.loads(text)) if text.strip() else []
    except UsageError as error:
        raise UsageError(f"the baseline `{path}`: {error}") from None
    except (ValueError, RecursionError) as error:
        cause = "holds a merge conflict" if "\n<<<<<<< " in f"\n{text}" else f"is not valid JSON: {error}"
        raise UsageError(f"the baseline `{path}` {cause}.") from None


def write(path: Path, entries: Iterable[BaselineEntry]) -> None:
    ordered = sorted(entries, key=lambda entry: (entry.file, entry.function, entry.code, entry.copy, entry.rule))
    document = {"baseline_version": VERSION, "entries": encode(tuple(ordered))}
    write_atomically(path, json.dumps(document, indent=2).encode() + b"\n")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other updates of this baseline waiting. The lock file lies beside it, where every user and machine looks."""
    path = path.resolve()
    lock_path = path.with_name(f".{path.name}.lock")
    with contextlib.ExitStack() as held:
        try:
            while not _acquire(lock_path, held):
                held.close()
        except OSError as error:  # filelock's Timeout is one
            raise UsageError(f"cannot lock `{path}`: {error.strerror or error}") from None
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows removes no file that is open
                lock_path.unlink()


def _acquire(lock_path: Path, held: contextlib.ExitStack) -> bool:
    """Take the lock, and return whether it counts. Holders remove the lock file, so it must still be the same file."""
    import filelock  # it loads asyncio, which a run that only reads the baseline would feel

    descriptor = os.open(lock_path, os.O_RDONLY | os.O_CREAT, 0o666)
    held.callback(os.close, descriptor)
    held.enter_context(filelock.FileLock(lock_path, timeout=_LOCK_SECONDS))
    try:
        return os.path.samestat(os.fstat(descriptor), lock_path.stat())
    except FileNotFoundError:
        return False


def _entries(document: object) -> list[BaselineEntry]:
    version = document.get("baseline_version") if isinstance(document, dict) else None
    if type(version) is int and version > VERSION:
        raise UsageError(f"its version is {version}, and this release reads up to {VERSION}. Upgrade compilecheck.")
    if version != VERSION:
        raise UsageError("it is some other file, without a `baseline_version` and `entries`.")
    try:
        entries = msgspec.convert(document, _Document).entries
    except msgspec.ValidationError as error:
        raise UsageError(f"{error}.") from None
    for entry in entries:
        known_rule(entry.rule)
    return entries
