"""Describes one call of a kernel: its parts, how it was varied, and the contract that it showed."""

import enum
import re
from dataclasses import dataclass


class Part(str, enum.Enum):
    ARGUMENT = "argument"
    OUTPUT = "output"
    AFTERWARDS = "afterwards"
    """The value is an argument or a piece of state, as the call has left it."""
    GRADIENT = "gradient"
    ALLOCATED = "allocated"
    """The value is a tensor that the kernel allocates and does not return."""


@dataclass(frozen=True, order=True)
class Label:
    """Identifies one value of a call. `str` gives the words for it in a message."""

    part: Part
    path: str = ""
    """This expression reaches the value, such as `xs[1]`. For an output it follows the result, such as `[0]`."""

    @property
    def parameter(self) -> str:
        return re.split(r"[\[.]", self.path)[0]

    def __str__(self) -> str:
        match self.part:
            case Part.OUTPUT:
                return f"`output{self.path}`" if self.path else "the output"
            case Part.AFTERWARDS:
                return f"`{self.path}` after the call"
            case Part.GRADIENT:
                return f"the gradient of {'an unnamed tensor' if self.path.isdigit() else f'`{self.path}`'}"
            case Part.ALLOCATED:
                return "a tensor that it allocates"
        return f"`{self.path}`"


class Varied(enum.Enum):
    NOTHING = "nothing"
    LAYOUT = "layout"
    OFFSET = "offset"
    VALUES = "values"
    SETTING = "setting"
    """A flag, a number, a dtype or the length of a list changes."""
    SHAPE = "shape"
    TIED_SIZES = "tied-sizes"
    """Sizes change, and those that are equal in the example stay equal."""
    HELD_OUT = "held-out"
    """These tied sizes are used to test a fake, and never to fit it."""
    FRACTION = "fraction"
    """A half is added to an integer."""
    RANK = "rank"
    DTYPE = "dtype"


@dataclass(frozen=True)
class Variation:
    """Says how a call differs from the example."""

    kind: Varied = Varied.NOTHING
    description: str = ""
    size: int | None = None
    """This size of the example was changed, if only one was."""
    argument: str = ""
    """This argument was changed, if only one was."""
    from_caller: bool = True
    """The target made this call. Otherwise the kernel's own arguments were changed, and a failure is no error."""


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: str

    @property
    def order(self) -> tuple[int, ...]:
        """Return the axes, from the one with the largest stride."""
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


class Sharing(enum.Enum):
    INPUT = "input"
    OUTPUT = "output"
    EARLIER_CALL = "earlier-call"


@dataclass(frozen=True)
class Alias:
    """Describes an output that shares its memory with something else."""

    output: Label
    sharing: Sharing
    other: Label | None = None


@dataclass(frozen=True)
class Contract:
    """Records what a kernel wrote, aliased and returned in one call."""

    written: tuple[Label, ...] = ()
    """The bytes of these arguments changed."""
    written_in_place: tuple[Label, ...] = ()
    """One of torch's in-place ops was applied to these arguments, even if it changed no value."""
    aliases: tuple[Alias, ...] = ()
    returned: Returned = Returned.NOTHING
    outputs: tuple[Layout, ...] = ()
    shared: tuple[int, ...] = ()
    """These are the positions of the outputs that are among the aliases."""
    returned_input: Label | None = None
    """This argument is itself the result."""
    draws_random_numbers: bool = False
