"""Follows a real run statement by statement, through the frames that Dynamo could trace into."""

import ast
import contextlib
import dis
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, Protocol

import torch

from ..._torch import visibility
from ...model.code import Owner
from ..target.adapted import is_adapted
from ..target.describe import Describer
from ..target.source import Body, Statement, body_of

_TRANSPARENT_STDLIB = ("contextlib", "functools")


@dataclass(eq=False)
class Activation:
    """Holds what is known of one frame of the real run."""

    frame: FrameType
    caller: "Activation | None"
    owner: Owner
    outer: "Activation | None" = None
    """This is the caller or, for a backward, which Dynamo traces without a caller, the call that runs it."""
    hidden: bool = False
    """Dynamo never looks inside it, so neither do we."""
    body: Body | None = None
    reached: bool | None = None
    """This says whether Dynamo would trace this frame. Finding out costs a trace, so it is done on demand."""
    statement: Statement | None = None
    line: int = 0
    results: dict[CodeType, object] = field(default_factory=dict)
    """This holds what the functions with graph breaks have returned during the current statement."""

    def callers(self) -> Iterator["Activation"]:
        caller = self.caller
        while caller:
            yield caller
            caller = caller.caller

    def nearest_statement_above(self) -> "Activation | None":
        return next((caller for caller in self.callers() if caller.statement), None)


class Listener(Protocol):
    def on_call(self, activation: Activation) -> None: ...
    def on_statement(self, activation: Activation, statement: Statement) -> None: ...
    def on_return(self, activation: Activation, value: object) -> None: ...
    def on_own_error(self, frame: FrameType, error: Exception) -> None: ...


class Follower:
    def __init__(self, describer: Describer, listener: Listener) -> None:
        self._describer, self._listener = describer, listener
        self._flag = visibility.CompilingFlag()
        self._top: Activation | None = None

    @contextlib.contextmanager
    def following(self, is_root: Callable[[FrameType], bool]) -> Iterator[None]:
        """Follow everything beneath the frames that `is_root` accepts."""
        earlier = sys.gettrace()
        with torch.compiler.set_stance("force_eager"), torch.autograd.set_multithreading_enabled(False):
            sys.settrace(functools.partial(self._on_call, is_root))
            try:
                yield
            finally:
                sys.settrace(earlier)
                self._flag.set(False)
                self._top = None

    def _on_call(self, is_root: Callable[[FrameType], bool], frame: FrameType, *_: object) -> Any:
        caller = self._top
        if caller and caller.hidden and visibility.starts_backward(frame, caller.frame):
            activation = self._activate(frame, None)
        elif caller.hidden if caller else not is_root(frame):
            return None
        else:
            activation = self._activate(frame, caller)
        activation.outer, self._top = caller, activation
        frame.f_trace_lines = activation.body is not None
        return self._on_event(frame, "call", None)

    def _activate(self, frame: FrameType, caller: Activation | None) -> Activation:
        code, module = frame.f_code, str(frame.f_globals.get("__name__", ""))
        owner = self._describer.owner(code.co_filename, caller.owner if caller else None, module)
        if caller is None:
            return Activation(frame, None, owner, body=body_of(code) if owner is Owner.CHECKER else None, reached=True)
        if owner is Owner.TORCH:
            return Activation(frame, caller, owner, hidden=not visibility.passes_through(module))
        if not owner.can_be_blamed:
            return Activation(frame, caller, owner, hidden=module not in _TRANSPARENT_STDLIB)
        is_whole = visibility.captures_whole(module) or is_adapted(frame)
        if code.co_name == "<module>" or is_whole or caller.reached is False:
            return Activation(frame, caller, owner, hidden=True)
        return Activation(frame, caller, owner, body=body_of(code))

    def _on_event(self, frame: FrameType, event: str, value: object) -> Any:
        activation = self._top
        if activation is None or activation.frame is not frame:
            return None  # a generator, resumed from hidden code
        self._flag.set(False)  # the listener may start Dynamo
        try:
            if event == "call" and _is_visible(activation):
                self._listener.on_call(activation)
            elif event == "line" and (statement := _statement_begun(activation)):
                activation.statement, activation.results = statement, {}
                self._listener.on_statement(activation, statement)
            elif event == "return":
                self._top = activation.outer
                self._listener.on_return(activation, value)
        except Exception as error:  # it would otherwise surface in the user's code, and end the tracing
            self._listener.on_own_error(frame, error)
        self._flag.set(self._top is not None and _is_visible(self._top))
        return self._on_event


def _is_visible(activation: Activation) -> bool:
    return activation.owner.can_be_blamed and not activation.hidden


def _statement_begun(activation: Activation) -> Statement | None:
    """Return the statement that begins at this line, if any. Python also reports lines that begin none."""
    frame, current = activation.frame, activation.statement
    statement = activation.body.by_line.get(frame.f_lineno) if activation.body else None
    if statement is None or _only_jumps(frame):
        return None
    earlier_line, activation.line = activation.line, frame.f_lineno
    if statement is current and frame.f_lineno != earlier_line:
        return None  # another of its lines
    if isinstance(statement.node, ast.With) and current and statement in current.ancestors():
        activation.statement = statement.parent or statement
        return None  # back on the `with` line to call `__exit__`
    return statement


def _only_jumps(frame: FrameType) -> bool:
    """Return whether a jump is next. A loop's final jump has the line of the body's last statement, run or not."""
    opcodes = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 8 : 2]
    return next((dis.opname[op] for op in opcodes if op != dis.EXTENDED_ARG), "").startswith("JUMP")
