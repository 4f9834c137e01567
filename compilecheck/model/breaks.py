"""Describes a graph break: where Dynamo stopped, and which values it was working on."""

import enum
from dataclasses import dataclass

from .code import Frame


class Role(enum.Enum):
    """Says what a value is to Dynamo."""

    TENSOR = "tensor"
    ADDRESS = "address"
    STORAGE = "storage"
    SYMBOL = "symbol"
    """The value is a number that is known only when the graph runs."""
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
    """Classifies Dynamo's exception class or graph break id, in terms that hold across releases."""

    DATA_DEPENDENT = "data-dependent"
    DISABLED = "disabled"
    FAKE_FAILED = "fake-failed"
    """An operation raised when it was run on fake tensors."""
    NOT_ADAPTABLE = "not-adaptable"
    """`adapt` covers the code, and has refused to make it an op."""
    EXCEPTION = "exception"
    """Dynamo concluded that the traced code raises."""
    OTHER = "other"


class TraceStart(enum.Enum):
    """Says where the trace that met a graph break started."""

    ENTRY = "entry"
    """The trace started at the target's entry, so this is the error that torch.compile itself gives."""
    RESUMED = "resumed"
    """The trace started at a statement after an earlier break, with the real values of its variables."""
    STEPPED_OVER = "stepped-over"
    """The trace stepped over an earlier break, with a placeholder for its result."""


@dataclass(frozen=True)
class Value:
    role: Role
    names: tuple[str, ...] = ()
    """Holds a function's own dotted name, or those of an object's class and its base classes."""
    method: str | None = None
    native: bool = False
    """It is implemented in C rather than in Python."""
    is_class: bool = False
    foreign: bool = False
    """It claims to be one of Python's built-ins, and is not."""
    large: bool = False
    """It is an integer big enough to be an address."""
    library: str | None = None
    carried: bool = False
    """It was made before the point where a trace resumed, and was passed to that trace."""
    has_fake: bool | None = None
    fake: Frame | None = None
    missing_defaults: tuple[tuple[str, str], ...] = ()
    """The fake requires these parameters, for each of which the op has the default that is spelled here."""
    definition: Frame | None = None

    @property
    def name(self) -> str:
        return ".".join(filter(None, (*self.names[:1], self.method)))


@dataclass(frozen=True)
class Operation:
    """Describes one bytecode instruction, with the values it was working on."""

    action: Action
    callee: Value | None = None
    operands: tuple[Value, ...] = ()

    def involves(self, *roles: Role) -> bool:
        return any(value.role in roles for value in (self.callee, *self.operands) if value)


@dataclass(frozen=True)
class Break:
    stack: tuple[Frame, ...]
    operation: Operation
    """This is what the innermost frame of the user's or a library's code was doing."""
    innermost: Operation
    """This is what failed in the end, perhaps deep in torch or the standard library."""
    error_kind: ErrorKind
    explanation: str
    dynamo_id: str | None
    error: str
    trace_start: TraceStart = TraceStart.ENTRY
    statement_breaks: bool = True
    """Says whether a trace without placeholders also broke under the user's statement."""
    failed_check: bool = False
    """A `torch._check` in a fake refused the call."""
    needs_capture_setting: bool = False
    """Dynamo would trace it with `capture_scalar_outputs` or `capture_dynamic_output_shape_ops`."""
    skips_autograd: bool = False
    """This torch can trace `torch.autograd.grad`, but is set not to."""
    abandons: str | None = None
    """Says what Dynamo gave up on because of it, in a real compile: all of a function, or the rest of one."""

    @property
    def is_in_triton_interpreter(self) -> bool:
        operations = (self.operation, self.innermost)
        values = (value for operation in operations for value in (operation.callee, *operation.operands) if value)
        names = (*(f"{frame.module}." for frame in self.stack), *(name for value in values for name in value.names))
        return any(name.startswith("triton.runtime.interpreter.") for name in names)


@dataclass(frozen=True)
class Function:
    """Holds what was seen of a function that lies on the path to a break."""

    file: str
    definition_line: int
    tensors: tuple[str, ...] = ()
    """These parameters held tensors."""
    takes_arguments: bool = False
    needs_gradients: bool = False
    returns_tensors: bool = False
    returns_nothing: bool = False
    cached: bool = False
