"""What `fix` asks a worker to find out, and the answers."""

import enum
from dataclasses import dataclass

from .audit import Op, Varied

NOTICE = "__compilecheck_notice__"
"""A built-in of the worker's. An instrumented copy passes a site's number and its value through it."""
CAPTURE = "__compilecheck_capture__"
"""Another: the decorator that marks the function to experiment on."""
DEVICE = "device "
"""Begins a setting that is a device. Its type follows."""


class Topic(enum.Enum):
    VALUES = "values"
    CONTRACT = "contract"
    RECORD = "record"
    REPLAY = "replay"
    COMPILED_REPLAY = "compiled-replay"
    VARIANTS = "variants"


@dataclass(frozen=True)
class Study:
    topic: Topic
    first: int = 0
    """The trial to begin at, after a crash in the one before."""
    op: str | None = None
    """The op to experiment on, if not the function under `CAPTURE`."""
    folder: str = ""
    """Where the original's results are kept."""
    trials: tuple[int, ...] = ()
    """Which of those to repeat."""


class Sort(enum.Enum):
    """The values are annotations, for those that a schema can hold."""

    TENSOR = "torch.Tensor"
    BOOL = "bool"
    INT = "int"
    FLOAT = "float"
    STR = "str"
    DTYPE = "torch.dtype"
    DEVICE = "torch.device"
    NONE = "None"
    SEQUENCE = "list"
    ADDRESS = "an address"
    TORCH = "one of torch's functions"
    FUNCTION = "a function"
    OBJECT = "an object"


@dataclass(frozen=True)
class Evaluated:
    """All that one expression gave, over several passes through the examples."""

    site: int
    sorts: tuple[Sort, ...]
    item_sorts: tuple[Sort, ...] = ()
    length: int | None = None
    """Of a sequence, if it was always the same."""
    class_name: str = ""
    needs_gradient: bool = False
    can_be_constant: bool = False
    """It holds no tensor or address, and either outlives the call or is a container that does not change."""
    repeats: bool = False
    """A second pass, on other tensors, gave equal values or the very same objects."""
    is_steady: bool = False
    """So did a third, after the inputs were made anew."""
    is_first_pass_only: bool = False
    follows_floats: bool = False
    """It changes when the floats among the target's arguments do."""

    @property
    def has_tensors(self) -> bool:
        return Sort.TENSOR in (*self.sorts, *self.item_sorts)


class Alteration(enum.Enum):
    NONE = "none"
    VALUES = "values"
    SIZE = "size"
    """Sizes that agree in the example still do."""
    HELD_OUT = "held-out"
    """The same, with sizes that nothing may be learned from."""
    ONE_SIZE = "one-size"
    SETTING = "setting"
    FRACTION = "fraction"
    """An integer, and a half."""
    RANK = "rank"
    DTYPE = "dtype"
    LAYOUT = "layout"


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: str

    @property
    def order(self) -> tuple[int, ...]:
        """The axes, from the one with the largest stride."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis]))

    def is_dense_in(self, order: tuple[int, ...]) -> bool:
        step = 1
        for axis in reversed(order):
            if self.shape[axis] > 1 and self.strides[axis] != step:
                return 0 in self.shape
            step *= self.shape[axis]
        return True

    @property
    def is_contiguous(self) -> bool:
        return self.is_dense_in(tuple(range(len(self.shape))))


class Returned(enum.Enum):
    NOTHING = "nothing"
    TENSOR = "tensor"
    TUPLE = "tuple"
    LIST = "list"
    OTHER = "other"


@dataclass(frozen=True)
class Sample:
    """One call that returned. Arguments go by the expressions that reach them, such as `x` and `parts[0]`."""

    alteration: Alteration
    tensors: dict[str, Layout]
    settings: dict[str, str]
    """The other arguments and the length of each list, as source. An object is `...`."""
    returned: Returned = Returned.NOTHING
    outputs: tuple[Layout, ...] = ()
    altered: str = ""
    written: tuple[str, ...] = ()
    shared: tuple[int, ...] = ()
    """The outputs whose memory is also an input's, another output's or an earlier call's."""
    returned_input: str | None = None
    is_blank: bool = False
    """Each output holds one value throughout."""
    is_faulty: bool = False
    """It overran a tensor, or depends on memory that the example's result does not."""
    differs: bool = False
    """Altering this one argument, in its layout or its values, gave other results."""
    draws_random_numbers: bool = False


@dataclass(frozen=True)
class Entangled:
    """What the function has to do with autograd, and with tensors that it is not given."""

    passes_gradients: bool
    could_pass_gradients: bool
    writes: tuple[str, ...]
    reads: tuple[str, ...] = ()


@dataclass(frozen=True)
class Declared:
    """An op that exists already."""

    op: Op
    parameters: tuple[str, ...]
    keyword_only: tuple[str, ...]
    defaults: dict[str, str]


@dataclass(frozen=True)
class Recorded:
    """A call for which the original's result is well defined."""

    trial: int
    kind: Varied
    description: str
    size: int | None = None
    has_gradients: bool = False
    undefined: tuple[str, ...] = ()
    """The results that are so only in part, or not at all."""
    is_undefined: bool = False
    """Nothing that it returns or writes is."""


@dataclass(frozen=True)
class Replayed:
    trial: int
    difference: str | None


@dataclass(frozen=True)
class Launched:
    op: str
    uncompiled: int
    compiled: int


@dataclass(frozen=True)
class Hosted:
    """Where the target runs."""

    has_compilecheck: bool
    modules: dict[str, str]
    """The files that it has imported and that are not installed, with their modules' names."""


StudyEvent = Evaluated | Sample | Entangled | Declared | Recorded | Replayed | Launched | Hosted
