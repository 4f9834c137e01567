"""Describes a graph break by the user's own line and the calls beneath it."""

import itertools
import sys
from dataclasses import dataclass
from functools import cached_property

from ...model.breaks import Action, Break, Role, Value
from ...model.code import Frame, Owner
from ...model.report import Boundary

_BACKENDS_OF = {"_cffi_backend": "cffi"}
"""Maps a compiled module that is installed beside its library, not inside it, to that library."""


@dataclass(frozen=True)
class Site:
    found: Break

    @cached_property
    def _depth(self) -> int:
        """Return the number of frames up to and including the user's line."""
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
        """Return whether the user's own line breaks the graph, rather than a library that it calls."""
        return not any(frame.owner.can_be_blamed for frame in self.below)

    @property
    def is_in_backward(self) -> bool:
        """Return whether the break is in an `autograd.Function`'s backward, which Dynamo traces with the forward."""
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
        """Return the definition of the function under `torch.compiler.disable`."""
        callees = (self.callee, self.found.innermost.callee)
        return next((callee.definition for callee in callees if callee and callee.role is Role.DISABLED), None)

    def spelling_of(self, boundary: Boundary) -> str | None:
        """Return the name by which the caller calls the function, which a decorator's wrapper does not reveal."""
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
        """Return the dotted names of what was called beneath the user's line, outermost first."""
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
        """Return the dotted names of the operands' classes."""
        operands = (*self.found.operation.operands, *self.found.innermost.operands)
        return [name for operand in operands for name in operand.names]

    @property
    def subject(self) -> str:
        """Return the words that name the user's call or line at the start of a message."""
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
