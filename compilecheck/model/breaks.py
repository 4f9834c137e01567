"""The structure of a graph break: where Dynamo stopped, and what it was holding."""

import enum
from dataclasses import dataclass

from .code import Frame


class Role(enum.Enum):
    """What a value is to Dynamo."""

    TENSOR = "tensor"
    ADDRESS = "address"
    STORAGE = "storage"
    SYMBOL = "symbol"
    """A number that is known only when the graph runs."""
    ARRAY = "array"
    OP = "op"
    DISABLED = "disabled"
    PLACEHOLDER = "placeholder"
    """Stands for the result of a call that was stepped over."""
    OBJECT = "object"


class Action(enum.Enum):
    CALL = "call"
    BRANCH = "branch"
    ENTER = "enter"
    IMPORT = "import"
    INDEX = "index"
    RETURN = "return"
    OTHER = "other"


class ErrorKind(enum.Enum):
    """What Dynamo's exception class or break id says, in terms that hold across releases."""

    DATA_DEPENDENT = "data-dependent"
    DISABLED = "disabled"
    FAKE_FAILED = "fake-failed"
    """An operation raised when it was run on fake tensors."""
    EXCEPTION = "exception"
    """Dynamo concluded that the traced code raises."""
    OTHER = "other"


class TraceStart(enum.Enum):
    """How the trace that met a break got there."""

    ENTRY = "entry"
    """From the target's entry: this is the error torch.compile itself gives."""
    RESUMED = "resumed"
    """From a statement behind an earlier break, with the real values of its variables."""
    STEPPED_OVER = "stepped-over"
    """By stepping over an earlier break, with a placeholder for its result."""


@dataclass(frozen=True)
class Value:
    role: Role
    names: tuple[str, ...] = ()
    """Dotted names: a function's own, or an object's class followed by the base classes."""
    method: str | None = None
    native: bool = False
    """Implemented in C rather than in Python."""
    is_class: bool = False
    foreign: bool = False
    """Claims to be one of Python's built-ins, and is not."""
    large: bool = False
    """An integer big enough to be an address."""
    library: str | None = None
    carried: bool = False
    """Made before the point where a trace resumed, and handed to it ready-made."""
    has_fake: bool | None = None
    definition: Frame | None = None

    @property
    def name(self) -> str:
        return ".".join(filter(None, (*self.names[:1], self.method)))


@dataclass(frozen=True)
class Operation:
    """One bytecode instruction, with the values it was working on."""

    action: Action
    callee: Value | None = None
    operands: tuple[Value, ...] = ()

    def involves(self, *roles: Role) -> bool:
        return any(value.role in roles for value in (self.callee, *self.operands) if value)


@dataclass(frozen=True)
class Break:
    stack: tuple[Frame, ...]
    operation: Operation
    """What the innermost frame of the user's or a library's code was doing."""
    innermost: Operation
    """What failed in the end, perhaps deep in torch or the standard library."""
    error_kind: ErrorKind
    explanation: str
    dynamo_id: str | None
    error: str
    trace_start: TraceStart = TraceStart.ENTRY
    statement_breaks: bool = True
    """Whether a trace without placeholders also broke under the user's statement."""
    failed_check: bool = False
    """A `torch._check` in a fake refused the call."""
    abandons: str | None = None
    """What Dynamo gave up on because of it, in a real compile: all of a function, or the rest of one."""


@dataclass(frozen=True)
class Function:
    """What was seen of a function that lies on the path to a break."""

    file: str
    definition_line: int
    tensors: tuple[str, ...] = ()
    """The parameters that held tensors."""
    takes_arguments: bool = False
    needs_gradients: bool = False
    returns_tensors: bool = False
    returns_nothing: bool = False
    cached: bool = False
