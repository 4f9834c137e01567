"""What `fix` asks a worker to find out, and the answers."""

import enum
from dataclasses import dataclass

from .audit import Op
from .kernels import Contract, Label, Layout, Variation, Varied

NOTICE = "__compilecheck_notice__"
"""A built-in of the worker's. An instrumented copy passes a site's number and its value through it."""
CAPTURE = "__compilecheck_capture__"
"""Another: the decorator that marks the function to experiment on."""
DEVICE = "device "
"""Begins a setting that is a device. Its type follows."""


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


@dataclass(frozen=True)
class Sample:
    """One call of a kernel that returned. Arguments go by the expressions that reach them, such as `parts[0]`."""

    variation: Variation
    tensors: dict[str, Layout]
    settings: dict[str, str]
    """The source of each other argument, and the length of each list. An object is `...`."""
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
    undefined: tuple[Label, ...] = ()
    """The results that two equal calls do not wholly agree on."""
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
    """Where the target runs."""

    has_compilecheck: bool
    modules: dict[str, str]
    """The files that it has imported and that are not installed, with their modules' names."""


StudyEvent = Evaluated | Sample | HiddenState | Declared | Recorded | Replayed | Launched | ModulesListed
