"""Places in code, and whose code it is."""

import enum
import os
from collections.abc import Sequence
from dataclasses import dataclass

LONGEST_SOURCE_LINE = 400


class Owner(enum.Enum):
    USER = "user"
    LIBRARY = "library"
    GENERATED = "generated"
    """Written at run time, by `exec` or by a kernel compiler."""
    STDLIB = "stdlib"
    TORCH = "torch"
    CHECKER = "compilecheck"

    @property
    def can_be_blamed(self) -> bool:
        """A break inside torch or the standard library belongs to the line that called into it."""
        return self in (Owner.USER, Owner.LIBRARY, Owner.GENERATED)


@dataclass(frozen=True)
class Frame:
    """A line of a running or traced function."""

    file: str
    line: int
    function: str
    owner: Owner = Owner.USER
    module: str = ""
    source: str = ""
    column: int | None = None
    end_column: int | None = None
    callee: str | None = None
    """What the line calls here, as its author spelled it."""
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
    """Where an interpreter keeps each kind of code."""

    start: str
    """The folder the user started in, which reported paths are relative to."""
    torch: str
    checker: str
    stdlib: str
    installed: tuple[str, ...]
    checked: tuple[str, ...] = ()
    """The target's own package, which is the user's even when it is installed."""
    beside: str | None = None
    """The target's folder, when it is not installed."""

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
