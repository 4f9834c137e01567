"""Defines the events of the audit, each of which says what an experiment on a custom op showed."""

import enum
from dataclasses import dataclass

from .code import Frame
from .kernels import Alias, Label, Variation


@dataclass(frozen=True)
class Argument:
    name: str
    spelling: str
    source: str | None
    """This expression makes the value again, where there is one."""
    by_keyword: bool = False


@dataclass(frozen=True)
class Op:
    name: str
    """This is `namespace::name`, or the qualified name of an `autograd.Function`."""
    mutates: tuple[str, ...] = ()
    definition: Frame | None = None
    fake: Frame | None = None
    backward: Frame | None = None
    has_mutates_args: bool = False
    """It comes from a decorator, rather than from a schema that its author wrote."""
    module: str | None = None
    """The `autograd.Function` is defined in this module."""


@dataclass(frozen=True)
class OpCall:
    op: Op
    stack: tuple[Frame, ...]
    arguments: tuple[Argument, ...]
    variation: Variation


@dataclass(frozen=True)
class AuditWanted:
    """The target calls a custom op, or hands out an address where the graph breaks."""

    addresses: bool


@dataclass(frozen=True)
class Examined:
    op: str
    variation: Variation


@dataclass(frozen=True)
class ChecksSizes:
    """The op raised when sizes that agree in the example did not."""

    op: str


@dataclass(frozen=True)
class ComputesNothing:
    """The op wrote none of its results, in a process that has a GPU's runtime and no GPU."""

    op: str


@dataclass(frozen=True)
class Mutated:
    call: OpCall
    argument: Label
    detail: str


@dataclass(frozen=True)
class Aliased:
    call: OpCall
    alias: Alias


@dataclass(frozen=True)
class FakeDiffered:
    call: OpCall
    output: Label
    aspect: str
    real: str
    fake: str
    real_layout: str = ""
    """Describes the real output's shape, strides and dtype together."""
    doubtful: bool = False
    """Sizes that agreed between the example's arguments no longer do."""


@dataclass(frozen=True)
class FakeRaised:
    """The fake refused a call that the kernel took."""

    call: OpCall
    error: str
    is_deliberate: bool
    """A `torch._check` refused it, or its sizes may be ones that the op never promised to take."""


@dataclass(frozen=True)
class LayoutMattered:
    call: OpCall
    argument: Label
    strides: tuple[int, ...]
    detail: str
    may_be_required: bool
    """The argument is dense, and the example passes it in this order of dimensions too."""


@dataclass(frozen=True)
class Overran:
    call: OpCall
    tensor: Label
    spelling: str
    before: int
    after: int
    """`before` and `after` count the elements that the op reached past each end."""


@dataclass(frozen=True)
class Unwritten:
    call: OpCall
    output: Label
    detail: str
    is_argument: bool = False
    is_computed: bool = False
    """The output is written, but computed from uninitialized memory."""
    beyond: str | None = None
    """That memory lies past the end of this input."""
    may_be_padding: bool = False
    reaches_result: bool | None = None


class Gap(enum.Enum):
    RAISES = "raises"
    DROPPED = "dropped"
    DROPPED_WHEN_COMPILED = "dropped-when-compiled"
    UNRECORDED_WRITE = "unrecorded-write"


@dataclass(frozen=True)
class BackwardMissing:
    call: OpCall
    argument: Label
    gap: Gap


@dataclass(frozen=True)
class GradientDiffered:
    call: OpCall
    outputs: tuple[int, ...]
    """These returned tensors were given a gradient."""
    argument: Label
    index: tuple[int, ...]
    given: float
    measured: float
    step: float
    wrong: int
    sampled: int
    is_substitute: bool
    """The function is flat, or the backward stops a gradient or passes one on, as authors do on purpose."""


@dataclass(frozen=True)
class GradientLayoutMattered:
    call: OpCall
    outputs: tuple[int, ...]
    argument: Label
    detail: str


@dataclass(frozen=True)
class StreamIgnored:
    call: OpCall
    output: Label
    detail: str


@dataclass(frozen=True)
class ReplayDiffered:
    call: OpCall
    output: Label
    detail: str


@dataclass(frozen=True)
class PointerDangled:
    stack: tuple[Frame, ...]
    tensor: str
    consequence: str
    uncompiled_too: bool
    inputs: tuple[Argument, ...]


@dataclass(frozen=True)
class ScalarTypeMattered:
    """Inductor is right only if this Triton kernel gets its Python floats as fp32."""

    kernel: Frame
    parameters: tuple[str, ...]
    stack: tuple[Frame, ...]


class Divergence(enum.Enum):
    DROPPED = "dropped"
    RECEIVES = "receives"
    PRODUCES = "produces"
    AFTERWARDS = "afterwards"
    """Every op agrees, and this is the last."""


@dataclass(frozen=True)
class Diverged:
    """A compiled run and an uncompiled one first differ at this custom op."""

    op: str
    stack: tuple[Frame, ...]
    divergence: Divergence
    what: str = ""
    after: str | None = None
    """The runs still agreed at this op, the one before."""


@dataclass(frozen=True)
class Merged:
    """Compiled code calls an op less often, though equal calls of it give different results."""

    backend: str
    op: str
    stack: tuple[Frame, ...]
    uncompiled: int
    compiled: int


AuditEvent = (
    AuditWanted | Examined | ChecksSizes | ComputesNothing | Mutated | Aliased
    | FakeDiffered | LayoutMattered | Overran | Unwritten | BackwardMissing | GradientDiffered
    | GradientLayoutMattered | StreamIgnored | ReplayDiffered | PointerDangled | Diverged | FakeRaised | Merged
    | ScalarTypeMattered
)  # fmt: skip
