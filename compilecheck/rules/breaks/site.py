"""A break as the user sees it: their own line, and what lies beneath it."""

import itertools
import sys
from dataclasses import dataclass
from functools import cached_property

from ...model.breaks import Action, Break, Role, Value
from ...model.code import Frame, Owner
from ...model.report import Boundary

_BACKENDS_OF = {"_cffi_backend": "cffi"}
"""Compiled halves that are installed beside their library rather than inside it."""


@dataclass(frozen=True)
class Site:
    found: Break

    @cached_property
    def _depth(self) -> int:
        """How many frames lead up to and include the user's line."""
        stack = self.found.stack
        users = [index for index, frame in enumerate(stack) if frame.owner is Owner.USER]
        if not users:
            return 0
        # A kernel compiler runs the kernel's body to translate it, and the body calls back into
        # the compiler. The line to change is then the launch, not one inside the kernel.
        culprit = self._library_from(users[-1] + 1)
        launches = (index for index in users[:-1] if culprit and self._calls_into(index, culprit))
        return next(launches, users[-1]) + 1

    def _calls_into(self, index: int, package: str) -> bool:
        callee = self.found.stack[index + 1]
        return callee.owner is Owner.LIBRARY and callee.package == package

    def _library_from(self, depth: int) -> str | None:
        packages = (frame.package for frame in self.found.stack[depth:] if frame.owner is Owner.LIBRARY)
        callee = self.found.operation.callee
        return next(packages, callee.library if callee else None)

    @property
    def above(self) -> tuple[Frame, ...]:
        return self.found.stack[: self._depth]

    @property
    def below(self) -> tuple[Frame, ...]:
        return self.found.stack[self._depth :]

    @property
    def frame(self) -> Frame | None:
        return self.above[-1] if self.above else None

    @cached_property
    def library(self) -> str | None:
        package = self._library_from(self._depth)
        return package and _BACKENDS_OF.get(package, package)

    @property
    def is_direct(self) -> bool:
        """The user's own line does it, rather than a library on its behalf."""
        return not any(frame.owner.can_be_blamed for frame in self.below)

    @property
    def is_in_backward(self) -> bool:
        """Dynamo traces an `autograd.Function`'s backward along with its forward."""
        return any(frame.module == "torch.autograd.function" for frame in self.found.stack[:1])

    @property
    def callee(self) -> Value | None:
        return self.found.operation.callee

    @property
    def op(self) -> Value | None:
        callees = (self.callee, self.found.innermost.callee)
        return next((callee for callee in callees if callee and callee.role is Role.OP), None)

    @property
    def disabled(self) -> Frame | None:
        """Where the function under `torch.compiler.disable` is defined."""
        callees = (self.callee, self.found.innermost.callee)
        return next((callee.definition for callee in callees if callee and callee.role is Role.DISABLED), None)

    def spelling_of(self, boundary: Boundary) -> str | None:
        """How its caller names the function, which a decorator's wrapper does not reveal."""
        if boundary.function.endswith(("__enter__", "__exit__")):
            return None  # the call on a `with` line is the constructor's
        for caller, frame in itertools.pairwise(self.above):
            if (frame.file, frame.definition_line) == (boundary.file, boundary.line):
                return caller.callee
        return None

    def involves(self, *roles: Role) -> bool:
        return self.found.operation.involves(*roles) or self.found.innermost.involves(*roles)

    @property
    def names_called(self) -> list[str]:
        """Dotted names of what was called beneath the user's line, outermost first."""
        blamed = max((at for at, frame in enumerate(self.below) if frame.owner.can_be_blamed), default=-1)
        names = [f"{frame.module}.{frame.function}" for frame in self.below]
        return [
            *names[: blamed + 1],
            *_names_of(self.callee),
            *names[blamed + 1 :],
            *_names_of(self.found.innermost.callee),
        ]

    @property
    def names_handled(self) -> list[str]:
        """Dotted names of the classes of the operands."""
        operands = (*self.found.operation.operands, *self.found.innermost.operands)
        return [name for operand in operands for name in operand.names]

    @property
    def subject(self) -> str:
        """The words for what the user's line does, to begin a sentence with."""
        frame = self.frame
        if frame is None:
            return "the target"
        if frame.callee and (self.found.operation.action is Action.CALL or not self.is_direct):
            return f"`{frame.callee}`" if len(frame.callee) <= 60 else "this call"
        return "this line"


def _names_of(callee: Value | None) -> list[str]:
    return [".".join(filter(None, (name, callee.method))) for name in callee.names] if callee else []


def is_standard(name: str) -> bool:
    return name.partition(".")[0] in sys.stdlib_module_names
