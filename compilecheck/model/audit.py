"""Defines the events of the audit, each of which says what an experiment on a kernel showed."""

import enum
from dataclasses import dataclass

from .code import Frame
from .kernels import Alias, Label, Variation
from .request import AuditTask


@dataclass(frozen=True)
class Argument:
    name: str
    spelling: str
    source: str | None
    """This expression makes the value again, where there is one."""
    by_keyword: bool = False


class KernelKind(enum.Enum):
    OP = "op"
    FUNCTION = "function"
    """It is a Python function that launches Triton or native code."""
    AUTOGRAD_FUNCTION = "autograd-function"
    FORWARD = "forward"
    BACKWARD = "backward"


@dataclass(frozen=True)
class Op:
    """Describes a kernel of any kind."""

    name: str
    """This is `namespace::name`, or the qualified name of a function, an `autograd.Function` or one of its passes."""
    mutates: tuple[str, ...] = ()
    definition: Frame | None = None
    fake: Frame | None = None
    backward: Frame | None = None
    has_mutates_args: bool = False
    """It comes from a decorator, rather than from a schema that its author wrote."""
    module: str | None = None
    """A kernel that is no op is defined in this module."""
    kind: KernelKind = KernelKind.OP

    @property
    def whole_name(self) -> str:
        """Return the name, which for a forward or a backward is that of its `autograd.Function`."""
        return self.name.rpartition(".")[0] if self.kind in (KernelKind.FORWARD, KernelKind.BACKWARD) else self.name


@dataclass(frozen=True)
class OpCall:
    op: Op
    stack: tuple[Frame, ...]
    arguments: tuple[Argument, ...]
    variation: Variation


@dataclass(frozen=True)
class AuditWanted:
    """The target calls a kernel, has graph breaks or has a reference to be compared with."""

    task: AuditTask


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
    offset: int = 0


@dataclass(frozen=True)
class Overran:
    call: OpCall
    tensor: Label
    spelling: str
    before: int
    after: int
    """`before` and `after` count the elements that the op reached past each end."""
    store: Frame | None = None


@dataclass(frozen=True)
class ReadOutside:
    call: OpCall
    output: Label
    detail: str
    load: Frame | None = None
    may_not_fit: bool = False
    """The inputs have another shape, so one argument may no longer fit another."""


@dataclass(frozen=True)
class OffsetWraps:
    """A Triton kernel multiplies a program's id in 32 bits, to get an offset that spans a whole tensor."""

    line: Frame
    stack: tuple[Frame, ...]
    parameter: str
    example: str
    smallest: str
    """These spell the tensor in the example, and the smallest like it at which the offset wraps."""
    is_flat: bool
    """The other factor is a constant, as in a kernel that walks a flat tensor block by block."""


@dataclass(frozen=True)
class BackwardWrote:
    call: OpCall
    argument: Label
    change: str | None
    """This says how a gradient of the target differs when the backward gets copies, if one does."""
    inputs: tuple[Argument, ...]


@dataclass(frozen=True)
class ReferenceDiffered:
    reference: str
    source: str
    """This expression gives the reference in a script."""
    what: str
    detail: str
    inputs: tuple[Argument, ...]
    variation: Variation
    is_shrunk: bool


@dataclass(frozen=True)
class ComparedWithReference:
    reference: str


@dataclass(frozen=True)
class ComparedWithBreaks:
    backend: str


@dataclass(frozen=True)
class Unwritten:
    call: OpCall
    output: Label
    detail: str
    is_argument: bool = False
    is_computed: bool = False
    """The output is written, but computed from uninitialized memory."""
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
    is_launch: bool = False
    """The backward launches a kernel itself, and not through an op."""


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
    SHARES_MEMORY = "shares-memory"
    """Two of its arguments share memory in the compiled run alone."""
    AUTOCAST = "autocast"
    """Its result depends on autocast, which is off inside it in the compiled run."""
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
class NoOpCalled:
    """The target fails or differs when it is compiled, and it calls no custom op."""


@dataclass(frozen=True)
class PrecisionMattered:
    """A difference goes away when inductor rounds to half precision after each operation."""


@dataclass(frozen=True)
class WriteMisplaced:
    """A difference goes away when these mutating ops are not given views at a storage offset."""

    ops: tuple[str, ...]
    stack: tuple[Frame, ...]
    """This leads to a call of one of them."""
    needs_slices: bool = False
    """The results differ only if the target's inputs are slices of larger tensors."""


class Origin(enum.Enum):
    """Says where the memory of a kernel's argument comes from."""

    KEPT = "a parameter, a buffer or a global"
    INPUT = "an input of the target"
    COMPUTED = "computed by the target"


@dataclass(frozen=True)
class CachedByAddress:
    """The op gives a stale result when an argument has new values at an address that it has seen."""

    call: OpCall
    argument: Label
    origin: Origin
    outlives_tensor: bool


@dataclass(frozen=True)
class Merged:
    """Compiled code calls an op less often, though equal calls of it give different results."""

    backend: str
    op: str
    stack: tuple[Frame, ...]
    uncompiled: int
    compiled: int


@dataclass(frozen=True)
class Redrawn:
    """When compiled code computes a checkpoint again, this op draws other random numbers than in the forward."""

    backend: str
    op: str
    stack: tuple[Frame, ...]


@dataclass(frozen=True)
class FailsAlone:
    """A graph with only one call of this op fails in the same way as the target's graph."""

    op: str
    stack: tuple[Frame, ...]
    declares_aliases: bool
    """Its schema says that it returns an argument."""
    written: tuple[str, ...]


AuditEvent = (
    AuditWanted | Examined | ChecksSizes | ComputesNothing | Mutated | Aliased
    | FakeDiffered | LayoutMattered | Overran | Unwritten | BackwardMissing | GradientDiffered
    | GradientLayoutMattered | StreamIgnored | ReplayDiffered | PointerDangled | Diverged | FakeRaised | Merged
    | ScalarTypeMattered | ReadOutside | OffsetWraps | BackwardWrote | ReferenceDiffered | ComparedWithReference
    | ComparedWithBreaks | Redrawn | FailsAlone | CachedByAddress | NoOpCalled | WriteMisplaced
    | PrecisionMattered
)  # fmt: skip
