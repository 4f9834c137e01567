"""Describes what `fix` asks a worker to find out, and the answers."""

import enum
from dataclasses import dataclass

from .audit import Op
from .kernels import Contract, Label, Layout, Variation, Varied

NOTICE = "__compilecheck_notice__"
"""Names a built-in of the worker, through which an instrumented copy passes a site's number and its value."""
CAPTURE = "__compilecheck_capture__"
"""Names the worker's built-in decorator that marks the function to sample."""
DEVICE = "device "
"""A setting that is a device begins with this prefix, followed by the device type."""


class Sort(enum.Enum):
    """Classifies a value. For the types that a schema can hold, the enum's value is the annotation."""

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
    """Summarizes all that one expression gave, over several passes through the examples."""

    site: int
    sorts: tuple[Sort, ...]
    item_sorts: tuple[Sort, ...] = ()
    length: int | None = None
    """This is the length of a sequence, if it was always the same."""
    class_name: str = ""
    needs_gradient: bool = False
    can_be_constant: bool = False
    """It holds no tensor or address, and either outlives the call or is a container that does not change."""
    repeats: bool = False
    """A second pass, on other tensors, gave equal values or the very same objects."""
    is_steady: bool = False
    """A third pass gave equal values or the same objects too, after the inputs were made anew."""
    is_first_pass_only: bool = False
    follows_floats: bool = False
    """It changes when the floats among the target's arguments do."""
    is_numpy: bool = False
    """It is a NumPy array of numbers, or a tuple or a list of them."""

    @property
    def has_tensors(self) -> bool:
        return Sort.TENSOR in (*self.sorts, *self.item_sorts)


@dataclass(frozen=True)
class Sample:
    """Describes one kernel call that returned. Arguments are named by expressions, such as `parts[0]`."""

    variation: Variation
    tensors: dict[str, Layout]
    settings: dict[str, str]
    """Holds the source of each other argument, and the length of each list. An object is `...`."""
    contract: Contract
    is_blank: bool = False
    """Each output holds one value throughout."""
    is_faulty: bool = False
    """It overran a tensor, or depends on memory that the example's result does not."""
    differs: bool = False
    """Changing the layout or the values of this one argument gave other results."""

    @property
    def kind(self) -> Varied:
        return self.variation.kind


@dataclass(frozen=True)
class HiddenState:
    """Says how the function uses autograd, and tensors that are not among its arguments."""

    passes_gradients: bool
    could_pass_gradients: bool
    writes: tuple[str, ...]
    reads: tuple[str, ...] = ()


@dataclass(frozen=True)
class Declared:
    """Describes an op that exists already."""

    op: Op
    parameters: tuple[str, ...]
    keyword_only: tuple[str, ...]
    defaults: dict[str, str]


@dataclass(frozen=True)
class Recorded:
    """Describes a call for which the original's result is well defined."""

    trial: int
    kind: Varied
    description: str
    size: int | None = None
    has_gradients: bool = False
    undefined: tuple[Label, ...] = ()
    """Two equal calls do not wholly agree on these results."""
    is_undefined: bool = False
    """No output is reproducible."""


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
class ModulesListed:
    """Describes the modules of the process in which the target runs."""

    has_compilecheck: bool
    modules: dict[str, str]
    """Maps each imported file that is not installed to its module's name."""


StudyEvent = Evaluated | Sample | HiddenState | Declared | Recorded | Replayed | Launched | ModulesListed
