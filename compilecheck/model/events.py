"""Defines the events that the probes and the runner observe. Events only record; findings are made elsewhere."""

import enum
import json
import traceback
import typing
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from .audit import Argument, AuditEvent, KernelKind
from .breaks import Break, Function
from .code import Frame, Roots
from .codec import decode, encode
from .env_checks import Gpu
from .fixing import StudyEvent
from .report import Adapted, Scope
from .timings import BenchEvent


class Phase(enum.Enum):
    START = "starting torch"
    IMPORT = "importing the target"
    INPUTS = "making the inputs"
    COLD_TRACE = "tracing before the first call"
    BREAK_SEARCH = "running uncompiled to look past the breaks"
    REFERENCE = "running uncompiled"
    COMPILED = "compiling and running"
    AUDIT = "auditing"
    TIMING = "timing"
    ACCOUNTING = "accounting for the time"


@dataclass(frozen=True)
class Failure:
    """Describes an exception, with the stack it was raised in."""

    kind: str
    message: str
    stack: tuple[Frame, ...] = ()
    traceback: str = ""


@dataclass(frozen=True)
class Spawned:
    pid: int


@dataclass(frozen=True)
class Started:
    environment: dict[str, str]
    rank: int | None = None


@dataclass(frozen=True)
class RootsFound:
    roots: Roots


@dataclass(frozen=True)
class Entered:
    phase: Phase
    backend: str | None = None


@dataclass(frozen=True)
class Imported:
    """Says how to import the target again."""

    module: str
    file: str | None
    """The file is given when `import` could not find the module by its name."""
    folders: tuple[str, ...]
    attribute: str
    built_with: str | None = None
    """If the attribute is a class, this is the source code of its arguments."""
    is_module: bool = False
    method: str | None = None


@dataclass(frozen=True)
class TargetLoaded:
    name: str
    definition: Frame | None
    was_compiled: bool


@dataclass(frozen=True)
class InputsChosen:
    source: str
    arguments: tuple[str, ...]
    """These are the first call's arguments, in the spelling of `-i` where there is one."""
    calls: int = 1
    guessed: bool = False
    no_grad: bool = False
    autocast: str | None = None


@dataclass(frozen=True)
class Refused:
    """The request cannot be carried out as written."""

    message: str


@dataclass(frozen=True)
class TargetRaised:
    failure: Failure
    wanted_gpu: bool = False


@dataclass(frozen=True)
class BreakSeen:
    found: Break
    warm: bool
    raised: bool = False
    """The program's own compile ended in an error, as under `fullgraph=True`."""


@dataclass(frozen=True)
class Compiled:
    """The program's own `torch.compile` had Dynamo trace a frame."""


@dataclass(frozen=True)
class Visits:
    file: str
    line: int
    count: int


@dataclass(frozen=True)
class BreaksSearched:
    functions: tuple[Function, ...]
    visits: tuple[Visits, ...]


@dataclass(frozen=True)
class OpArgument:
    op: str
    parameter: str
    is_float: bool


@dataclass(frozen=True)
class Guard:
    """Describes a guard of a compiled graph that failed for a later call."""

    subject: str
    text: str
    about_kind: bool = False
    """It tests a dtype, device, rank or the like, of which there are only a few."""
    frame: Frame | None = None
    specialized_by: OpArgument | None = None
    """The value is a constant of the graph, since the schema of this op takes no symbolic one."""
    is_size_0_or_1: bool = False
    """Every symbolic size has this guard. A decoding loop fails it for each combination of sizes that can be 1."""


@dataclass(frozen=True)
class Recompiled:
    backend: str | None
    guard: Guard
    frame: Frame | None = None
    """This is the recompiled function, when it is not the target."""
    part: str = ""
    """After each break, the remainder of a function is compiled, and recompiled, by itself."""


@dataclass(frozen=True)
class LimitReached:
    backend: str | None
    frame: Frame | None
    limit: int
    guard: Guard | None
    sharers: tuple[str, ...] = ()
    """These functions share this frame's code object, when there are several."""
    wrapper: str | None = None
    silent: bool = False
    """torch raised nothing, and ran the frame uncompiled."""
    all_guards: tuple[Guard, ...] = ()
    """Each of the frame's graphs has failed one of these."""


class Skip(enum.Enum):
    DISPATCH_MODE = "dispatch-mode"
    GENERATOR = "generator"
    ERROR = "error"


@dataclass(frozen=True)
class FrameSkipped:
    frame: Frame | None
    switch: str | None = None
    """This setting has turned Dynamo off, if one has."""
    why: Skip | None = None
    error: str | None = None


class Switch(enum.Enum):
    """Names a setting that turns Dynamo off, as the user spells it."""

    DYNAMO_VARIABLE = "TORCHDYNAMO_DISABLE=1"
    COMPILE_VARIABLE = "TORCH_COMPILE_DISABLE=1"
    CONFIG = "torch._dynamo.config.disable"
    FORCE_EAGER = 'torch.compiler.set_stance("force_eager")'
    EAGER_ON_RECOMPILE = 'torch.compiler.set_stance("eager_on_recompile")'

    @property
    def is_stance(self) -> bool:
        return self in (Switch.FORCE_EAGER, Switch.EAGER_ON_RECOMPILE)


@dataclass(frozen=True)
class SwitchedOff:
    """The program used `torch.compile` while Dynamo was off."""

    switch: Switch


@dataclass(frozen=True)
class Unwatched:
    """A process loaded torch without the watcher."""

    command: str


class Occasion(enum.Enum):
    """Says which call of the target was compared."""

    EXAMPLE = "example"
    IN_SEQUENCE = "in-sequence"
    """An example ran in the state that the calls before it had left."""
    OTHER_VALUES = "other-values"
    TELLING_VALUES = "telling-values"
    """An example ran with other values in place of its zeros or NaN, which could hide a fault."""
    AT_OFFSETS = "at-offsets"
    """An example was compiled with symbolic sizes, and its inputs started inside their storage."""
    WITH_BREAKS = "with-breaks"
    """An example was compiled without `fullgraph=True`."""


@dataclass(frozen=True)
class BackendRaised:
    backend: str
    failure: Failure
    compiling: bool
    backward: bool
    devices: tuple[str, ...] = ()
    """The graph's tensors are on these devices."""
    occasion: Occasion = Occasion.EXAMPLE


@dataclass(frozen=True)
class Differed:
    backend: str
    what: str
    detail: str
    calls: tuple[tuple[Argument, ...], ...] = ()
    """Holds the first call, and the one that differed if that is another."""
    occasion: Occasion = Occasion.EXAMPLE
    may_be_deliberate: bool = False
    """It is a Python number in the state, or a tensor that only one of the two runs has left there."""


@dataclass(frozen=True)
class BackendRan:
    backend: str
    seconds: float
    graphs: int
    backward: bool
    compared: bool
    needs_fullgraph: bool = False


class ExportStage(enum.Enum):
    EXPORT = "`torch.export.export`"
    SAVE = "`torch.export.save`"
    LOAD = "`torch.export.load` in a new process"
    RUN = "the exported program in a new process"


@dataclass(frozen=True)
class ExportEnded:
    stage: ExportStage
    failure: Failure | None = None
    """It has no kind if the process has died."""
    difference: str | None = None
    is_all_compared: bool = True


@dataclass(frozen=True)
class OperationsCounted:
    """The first example call, with its backward, runs this many of torch's operations."""

    count: int


@dataclass(frozen=True)
class TargetPrinted:
    text: str


@dataclass(frozen=True)
class KernelsAdapted:
    packages: tuple[str, ...]
    kernels: tuple[Adapted, ...] = ()


@dataclass(frozen=True)
class Unchecked:
    what: str
    reason: str
    scope: Scope | None = None


@dataclass(frozen=True)
class Logged:
    message: str


@dataclass(frozen=True)
class AuditBegun:
    """The trace has ended, and the events that follow belong to its audit."""


@dataclass(frozen=True)
class TrialBegun:
    number: int
    what: str


@dataclass(frozen=True)
class TrialsEnded:
    pass


@dataclass(frozen=True)
class PackageImported:
    """A process under `survey` is about to import the package."""

    search_path: tuple[str, ...]


@dataclass(frozen=True)
class Defined:
    """The surveyed package defines this op, `autograd.Function` or, if it has no kind, plain function."""

    target: str
    kind: KernelKind | None
    launches: bool
    uses: tuple[str, ...]


@dataclass(frozen=True)
class NotImported:
    """Importing this module of the surveyed package has raised."""

    module: str
    error: str


@dataclass(frozen=True)
class Replayable:
    """A recorded call was made again."""

    path: str
    difference: str | None


@dataclass(frozen=True)
class GpusFound:
    gpus: tuple[Gpu, ...]


@dataclass(frozen=True)
class EnvChecked:
    seconds: float
    error: str | None = None
    """This is the whole traceback."""
    unloadable: tuple[str, ...] = ()
    """Holds the dynamic linker's error for each of a library's binaries that it cannot load."""


@dataclass(frozen=True)
class CheckerFailed:
    failure: Failure

    @classmethod
    def while_loading(cls, error: Exception) -> "CheckerFailed":
        """Return the event without a stack of frames, since the probes that describe one are what did not load."""
        return cls(Failure(type(error).__name__, str(error), traceback="".join(traceback.format_exception(error))))


@dataclass(frozen=True)
class Finished:
    pass


@dataclass(frozen=True)
class Exited:
    status: int
    """A signal is negative, as in `subprocess`."""


@dataclass(frozen=True)
class Interrupted:
    signal: int


@dataclass(frozen=True)
class Died:
    """The worker ended, or was ended, before it had finished."""

    status: int | None = None
    out_of_seconds: float | None = None
    out_of_memory: int | None = None
    stack: tuple[Frame, ...] = ()


@dataclass(frozen=True)
class Printed:
    tail: str
    total_bytes: int
    cut: bool


Event = (
    Spawned | Started | RootsFound | Entered | Imported | TargetLoaded | InputsChosen | Refused | TargetRaised
    | BreakSeen | Compiled | BreaksSearched | Recompiled | LimitReached | FrameSkipped | BackendRaised | Differed
    | BackendRan | Unchecked | GpusFound | EnvChecked | CheckerFailed | Finished | Exited
    | Interrupted | Died | Printed | SwitchedOff | Unwatched | TrialBegun | TrialsEnded | KernelsAdapted
    | Logged | AuditBegun | ExportEnded | OperationsCounted | TargetPrinted
    | PackageImported | Defined | NotImported | Replayable | AuditEvent | StudyEvent | BenchEvent
)  # fmt: skip
Emit = Callable[[Event], None]
E = TypeVar("E")

_KINDS: dict[str, type[Event]] = {kind.__name__: kind for kind in typing.get_args(Event)}


def to_line(event: Event) -> bytes:
    return json.dumps([type(event).__name__, encode(event)]).encode() + b"\n"


def from_lines(lines: Iterable[bytes]) -> Iterator[Event]:
    for line in lines:
        try:
            kind, fields = json.loads(line)
            event = decode(_KINDS[kind], fields)
        except ValueError:  # cut short by the writer's death
            continue
        yield event


def each(events: Iterable[Event], kind: type[E]) -> list[E]:
    return [event for event in events if isinstance(event, kind)]


def adapted_kernels(events: Iterable[Event]) -> tuple[Adapted, ...]:
    return tuple(dict.fromkeys(kernel for event in each(events, KernelsAdapted) for kernel in event.kernels))


def adapted_packages(events: Iterable[Event]) -> set[str]:
    return {package for event in each(events, KernelsAdapted) for package in event.packages}


def last(events: Iterable[Event], kind: type[E]) -> E | None:
    return next(reversed(each(events, kind)), None)
