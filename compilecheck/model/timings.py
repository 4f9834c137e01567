"""Defines the events of `bench`, which say where the time went. Amounts are per call of the target."""

import enum
from dataclasses import dataclass

from .audit import OpCall
from .code import Frame

UNCOMPILED, CUDA_GRAPHS = "uncompiled", "cuda-graphs"
"""These are the ways to run a target, besides the backends."""


@dataclass(frozen=True)
class WarmedUp:
    way: str
    compile_seconds: float
    breaks: bool
    gave_up: bool
    """Dynamo reached its recompile limit, and runs some frame uncompiled."""


@dataclass(frozen=True)
class Timed:
    device: str
    backward: bool
    rounds: dict[str, tuple[float, ...]]
    """Maps each way to the seconds that a call took in each round."""


@dataclass(frozen=True)
class PeakMeasured:
    way: str
    bytes: int


@dataclass(frozen=True)
class GpuBusy:
    """Says how long the GPU works when it never has to wait for the host."""

    way: str
    seconds: float


@dataclass(frozen=True)
class Profiled:
    way: str
    shares: dict[str, float]
    """Maps each op that no other op has called to its share of the call's time."""


@dataclass(frozen=True)
class EntryTimed:
    """Says what entering and leaving the smallest compiled function costs."""

    seconds: float


class Wrapper(enum.Enum):
    TORCH = "torch"
    TORCH_WITH_RARE_TYPES = "torch-with-rare-types"
    """Its schema has types that our fast path lacks."""
    OURS_ON_THE_SLOW_PATH = "ours-on-the-slow-path"


@dataclass(frozen=True)
class Dispatched:
    call: OpCall
    calls: int
    seconds_each: float
    """Each call spends this long outside the kernel."""
    kernel_seconds_each: float
    wrapper: Wrapper


@dataclass(frozen=True)
class Copied:
    """Compiled code copies an op's argument, where the uncompiled target does not."""

    call: OpCall
    argument: str
    is_written: bool
    strides: tuple[int, ...] | None
    """The copy has these strides, if they differ from the argument's."""
    is_copied_back: bool
    copies: int
    bytes: int
    seconds: float


@dataclass(frozen=True)
class LeftUnwritten:
    call: OpCall
    arguments: tuple[str, ...]
    bytes: int
    trials: int


@dataclass(frozen=True)
class RanInside:
    """Lists the torch operations in an op's kernel that inductor could have fused."""

    call: OpCall
    calls: int
    operations: dict[str, int]
    seconds: float


@dataclass(frozen=True)
class Partitioned:
    """Inductor left this out of its CUDA graphs."""

    reason: str
    op: str | None = None
    is_tagged_unsafe: bool = False


@dataclass(frozen=True)
class GraphSkipped:
    """torch did not capture a graph."""

    reason: str
    writes_input: bool = False
    lines: tuple[int, ...] = ()
    """These are the line numbers in the stack that torch blames, if it knows one."""
    ops: tuple[str, ...] = ()
    """torch names these ops as the cause."""


@dataclass(frozen=True)
class GraphsReplayed:
    replays: int
    skips: tuple[GraphSkipped, ...]
    partitions: tuple[Partitioned, ...]


@dataclass(frozen=True)
class CaptureFailed:
    error: str
    stack: tuple[Frame, ...] = ()


@dataclass(frozen=True)
class OpUsed:
    call: OpCall


BenchEvent = (
    WarmedUp | Timed | PeakMeasured | GpuBusy | EntryTimed | Dispatched | Copied | LeftUnwritten | RanInside
    | GraphsReplayed | CaptureFailed | OpUsed | Profiled
)  # fmt: skip
