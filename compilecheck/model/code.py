"""Describes places in code, and whose code it is."""

import enum
import os
from collections.abc import Sequence
from dataclasses import dataclass

LONGEST_SOURCE_LINE = 400


class Owner(enum.Enum):
    USER = "user"
    LIBRARY = "library"
    GENERATED = "generated"
    """The code was written at run time, by `exec` or by a kernel compiler."""
    STDLIB = "stdlib"
    TORCH = "torch"
    CHECKER = "compilecheck"

    @property
    def can_be_blamed(self) -> bool:
        """Return whether a graph break can be reported here. In torch or the stdlib it goes to the calling line."""
        return self in (Owner.USER, Owner.LIBRARY, Owner.GENERATED)


@dataclass(frozen=True)
class Frame:
    """Describes a line of a running or traced function."""

    file: str
    line: int
    function: str
    owner: Owner = Owner.USER
    module: str = ""
    source: str = ""
    column: int | None = None
    end_column: int | None = None
    callee: str | None = None
    """This is what the line calls here, as its author spelled it."""
    definition_line: int = 0

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


def innermost_user_frame(stack: Sequence[Frame]) -> Frame | None:
    return next((frame for frame in reversed(stack) if frame.owner is Owner.USER), None)


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


@dataclass(frozen=True)
class Roots:
    """Says where an interpreter keeps each kind of code."""

    start: str
    """The user started in this folder, and reported paths are relative to it."""
    torch: str
    checker: str
    stdlib: str
    installed: tuple[str, ...]
    checked: tuple[str, ...] = ()
    """This is the target's own package, which is the user's even when it is installed."""
    beside: str | None = None
    """This is the target's folder, when it is not installed."""

    def owner(self, file: str) -> Owner:
        if file.startswith("<frozen "):
            return Owner.STDLIB
        # Most specific first: site-packages lies inside the standard library's folder.
        for owner, folders in (
            (Owner.TORCH, (self.torch,)),
            (Owner.CHECKER, (self.checker,)),
            (Owner.USER, self.checked),
            (Owner.LIBRARY, self.installed),
            (Owner.STDLIB, (self.stdlib,)),
        ):
            if any(is_inside(file, folder) for folder in folders):
                return owner
        return Owner.USER

    def is_in_project(self, file: str) -> bool:
        folders = filter(None, (self.start, self.beside, *self.checked))
        below = (file[len(folder) :] for folder in folders if is_inside(file, folder))
        return any(f"{os.sep}." not in path for path in below)

    def shorten(self, file: str) -> str:
        return os.path.relpath(file, self.start) if is_inside(file, self.start) else file
