"""Makes other inputs for the target. Varying these, not an op's, keeps whatever the target checks or ensures."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ...kernels.layouts import LARGEST_VARIED, TILE, expanded, interleaved, padded, resized, shifted, transposed
from ...kernels.memory import may_be_index
from ...kernels.sizes import sizes_fixed_by_indices
from ...model.events import Unchecked
from ...model.kernels import Variation, Varied
from ...model.phrases import joined
from ...model.request import format_size
from ...values.copying import like, map_tensors
from ...values.spelling import spell_tensor
from ...values.tensors import chunks, is_plain, largest, packed_as_uint8
from .calls import Call
from .subject import Subject

_MOST_SIZES = 4
_MOST_SINGLED_OUT = 4
_MOST_NAMED = 3
_PAST_BLOCKS = (1025, 129)
_MOST_BYTES_MADE = 2**30
IGNORED_LABEL = -100
_OTHER_DTYPES = {torch.float32: torch.bfloat16, torch.bfloat16: torch.float16, torch.int64: torch.int32}

MOST_SHAPES_IF_LARGE = 2

Convert = Callable[[torch.Tensor], torch.Tensor]
Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Variant:
    variation: Variation
    make: Callable[[], Call]
    risky: bool = True
    """A kernel that mishandles it could reach past the guard bands."""
    lay_out: Convert = lambda gradient: gradient
    has_ties: bool = False


LAYOUTS: dict[str, Convert] = {
    "transposed in memory": transposed,
    "as every second element of a wider tensor": interleaved,
    "as the first columns of a wider tensor": padded,
}

_VALUES: dict[str, tuple[Convert, bool]] = {
    "much larger values in the inputs": (lambda tensor: tensor * 64, False),
    "negative values in the inputs": (lambda tensor: -tensor.abs(), False),
    "zeros and ties in the inputs": (torch.round, True),
}
"""Each has the change, and whether it makes ties."""


def with_new_values(call: Call, round_: int = 0) -> Call:
    """Move each float towards zero, keeping its sign and its rank. Leave indices, lengths and masks as they are."""

    def shrunk(tensor: torch.Tensor) -> torch.Tensor:
        if not _is_float(tensor):
            return tensor
        top, twin = largest(tensor) or 1.0, torch.empty_like(tensor, requires_grad=False)
        for _, (old, new) in chunks(tensor.detach(), twin):
            values = old.to(torch.float64 if old.dtype is torch.float64 else torch.float32)
            new.copy_(values * 0.8 ** (round_ + 1) * (1 - 0.25 * (values.abs() / top).clamp(max=1)))
        return like(tensor, twin)

    return _converted(call, shrunk)


def at_offsets(call: Call) -> Call:
    """Make each contiguous tensor a slice of a larger one, as a batch of a dataset is."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return like(tensor, shifted(tensor.detach())) if is_plain(tensor) and tensor.is_contiguous() else tensor

    return _converted(call, moved)


def has_floats(subject: Subject, call: Call) -> bool:
    return any(isinstance(value, torch.Tensor) and _is_float(value) for _, value in subject.named_inputs(call))


class InputVariations:
    def __init__(self, subject: Subject, bytes_made: int = 0) -> None:
        """`bytes_made` is the size of all that the target computes on the example."""
        self._subject, self._call, self._bytes_made = subject, subject.calls[0], bytes_made
        self._tensors = self._tensors_of(self._call)
        self._fixed = sizes_fixed_by_indices([*self._tensors.values(), *subject.kept_tensors])
        self._kept_sizes = {size for tensor in subject.kept_tensors for size in tensor.shape}
        self.is_cut_down = self._bytes(self._shapes()) > LARGEST_VARIED
        self._base = self._cut_down()
        self.are_too_large = self._bytes(self._base) > LARGEST_VARIED

    def all(self, *, every_shape: bool = False) -> list[Variant]:
        """Return the variants. A large target gets one layout and, without `every_shape`, few shapes."""
        if self.are_too_large:
            return []
        layouts, reshapings = list(self._layouts()), list(self._reshapings())
        if self._subject.is_large:  # the variant that changes every size has no size of its own
            reshapings.sort(key=lambda variant: variant.variation.size is not None)
            layouts, reshapings = layouts[:1], reshapings[: None if every_shape else MOST_SHAPES_IF_LARGE]
        return [*layouts, *self._values(), *self._flags(), *reshapings]

    def for_the_audit(self, has_ignored_label: bool) -> list[Variant]:
        """Return `all`, and variants that may hang or be refused too often to be worth recording for `fix`."""
        if self.are_too_large:
            return []
        more = (*self._offsets(), *self._special_values(has_ignored_label), *self._dtypes())
        return [*self.all(), *more, *(() if self._subject.is_large else self._far_larger())]

    def _variant(self, kind: Varied, words: str, convert: Convert, **options: Any) -> Variant:
        make = functools.partial(self._made, self._base, convert)
        return Variant(self._described(kind, words, self._base), make, **options)

    def _offsets(self) -> Iterator[Variant]:
        yield self._variant(Varied.OFFSET, "inputs that start inside their storage", shifted, risky=self.is_cut_down)
        if any(tensor.requires_grad for tensor in (*self._tensors.values(), *self._subject.kept_tensors)):
            words = "an expanded gradient, as after `sum()`"
            yield self._variant(Varied.LAYOUT, words, torch.clone, lay_out=expanded, risky=self.is_cut_down)

    def _special_values(self, has_ignored_label: bool) -> Iterator[Variant]:
        for words, (change, has_ties) in _VALUES.items() if has_floats(self._subject, self._call) else ():

            def convert(tensor: torch.Tensor, change: Convert = change) -> torch.Tensor:
                return change(tensor) if _is_float(tensor) else tensor

            yield self._variant(Varied.VALUES, words, convert, has_ties=has_ties)
        if has_ignored_label and any(map(_may_be_labels, self._tensors.values())):
            yield self._variant(Varied.VALUES, f"a label of {IGNORED_LABEL}", _with_ignored_label)

    def _dtypes(self) -> Iterator[Variant]:
        present = {tensor.dtype for tensor in self._tensors.values()}
        for old, new in _OTHER_DTYPES.items():
            if old in present:

                def convert(tensor: torch.Tensor, old: torch.dtype = old, new: torch.dtype = new) -> torch.Tensor:
                    return tensor.to(new) if tensor.dtype == old else tensor

                yield self._variant(Varied.DTYPE, f"inputs in {new}", convert, has_ties=new.itemsize == 2)

    def _far_larger(self) -> Iterator[Variant]:
        for shapes, size in filter(self._is_affordable, self._past_blocks()):
            yield Variant(self._described(Varied.SHAPE, "", shapes, size), functools.partial(self._made, shapes))

    def _is_affordable(self, grown: tuple[Shapes, int]) -> bool:
        return self._bytes_made * self._bytes(grown[0]) <= _MOST_BYTES_MADE * self._bytes(self._shapes())

    def _past_blocks(self) -> Iterator[tuple[Shapes, int]]:
        """Yield sizes just past the blocks that kernels commonly have, which a small example never fills."""
        for size, larger in zip(
            (size for size in self._sizes() if size not in self._kept_sizes), _PAST_BLOCKS, strict=False
        ):
            if size < larger and self._bytes(shapes := _replaced(self._base, {size: larger})) <= LARGEST_VARIED:
                yield shapes, size

    def gaps(self) -> Iterator[Unchecked]:
        if self.are_too_large:
            reason = f"the inputs exceed {format_size(LARGEST_VARIED)}B, and cannot be cut down"
            yield Unchecked("other layouts and shapes", reason)
            return
        if self._subject.is_large:
            yield Unchecked("further layouts and shapes", "few are tried on so large a target. `trace` audits more")
        elif not all(map(self._is_affordable, self._past_blocks())):
            yield Unchecked("much larger sizes", "the whole target would need too much memory. Check one layer alone")
        for what, count, most in (
            ("sizes", len(self._sizes()), _MOST_SIZES),
            ("flags", len(self._bools()), _MOST_SINGLED_OUT),
        ):
            if count > most:
                yield Unchecked(f"further {what} of the inputs", f"only {most} of {count} are varied")

    def _sizes(self) -> list[int]:
        shapes = self._base.values()
        ends_first = [shape[axis] for axis in (-1, 0, 1, 2, 3) for shape in shapes if len(shape) > max(axis, 0)]
        return [size for size in dict.fromkeys(ends_first) if size > 1 and size not in self._fixed]

    def _bools(self) -> list[tuple[str, bool]]:
        return [(name, arg) for name, arg in self._subject.named_arguments(self._call).items() if type(arg) is bool]

    def _tensors_of(self, call: Call) -> dict[str, torch.Tensor]:
        named = ((name, value) for name, value in self._subject.named_inputs(call) if isinstance(value, torch.Tensor))
        distinct = {id(arg): (name, arg) for name, arg in named if is_plain(arg) and packed_as_uint8(arg) is arg}
        return dict(distinct.values())

    def _shapes(self) -> Shapes:
        return {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}

    def _bytes(self, shapes: Shapes) -> int:
        return sum(torch.Size(shape).numel() * self._tensors[name].itemsize for name, shape in shapes.items())

    def _cut_down(self) -> Shapes:
        """Halve the largest size for as long as needed. An index might point at what is cut off."""
        shapes = self._shapes()
        while self._bytes(shapes) > LARGEST_VARIED and not any(map(may_be_index, self._tensors.values())):
            free = {size for shape in shapes.values() for size in shape if size > TILE} - self._kept_sizes
            if not free:
                break
            shapes = _replaced(shapes, {max(free): max(max(free) // 2 // TILE, 1) * TILE})
        return shapes

    def _made(self, shapes: Shapes, convert: Convert = lambda tensor: tensor, only: list[str] | None = None) -> Call:
        names = {id(tensor): name for name, tensor in self._tensors.items()}

        def make(tensor: torch.Tensor) -> torch.Tensor:
            if (name := names.get(id(tensor))) is None:
                return tensor
            twin = resized(tensor.detach(), shapes[name])
            return like(tensor, convert(twin) if only is None or name in only else twin)

        return _converted(self._call, make)

    def _described(self, kind: Varied, change: str, shapes: Shapes, size: int | None = None) -> Variation:
        reshaped = [
            f"`{name}` as {spell_tensor(self._tensors[name].dtype, shape)}"
            for name, shape in shapes.items()
            if shape != tuple(self._tensors[name].shape)
        ]
        return Variation(kind, joined([*reshaped[:_MOST_NAMED], *filter(None, [change])]), size)

    def _layouts(self) -> Iterator[Variant]:
        """Vary layouts together, then singly: the target may refuse one, and two equal layouts can hide the fault."""
        movable = [name for name, shape in self._base.items() if torch.Size(shape).numel() > 1]
        for words, convert in LAYOUTS.items():
            names = [name for name in movable if convert is interleaved or len(self._base[name]) > 1]
            data = [name for name in names if not may_be_index(self._tensors[name])]
            singles = [[name] for name in names[:_MOST_SINGLED_OUT]] if convert is interleaved else []
            for group in dict.fromkeys(map(tuple, filter(None, [data, names, *singles]))):
                change = f"{joined([f'`{name}`' for name in group[:_MOST_NAMED]])} {words}"
                yield Variant(
                    self._described(Varied.LAYOUT, change, self._base),
                    functools.partial(self._made, self._base, convert, list(group)),
                    risky=self.is_cut_down or not set(group) <= set(data),
                    lay_out=convert,
                )

    def _values(self) -> Iterator[Variant]:
        if has_floats(self._subject, self._call):
            variation = self._described(Varied.VALUES, "other values in the inputs", self._base)
            yield Variant(variation, lambda: with_new_values(self._made(self._base)), risky=self.is_cut_down)

    def _flags(self) -> Iterator[Variant]:
        for name, value in self._bools()[:_MOST_SINGLED_OUT]:
            variation = self._described(Varied.SETTING, f"`{name}={not value}`", self._base)
            yield Variant(variation, functools.partial(self._flipped, name))

    def _flipped(self, flag: str) -> Call:
        call = self._made(self._base)
        values = [not value if name == flag else value for name, value in self._subject.named_arguments(call).items()]
        return Call(tuple(values[: len(call.args)]), dict(zip(call.kwargs, values[len(call.args) :], strict=True)))

    def _reshapings(self) -> Iterator[Variant]:
        """Yield variants with other shapes. Sizes only grow, so that each index stays in range."""
        tried = [self._base]
        for shapes, size in self._other_shapes():
            if shapes not in tried and self._bytes(shapes) <= 4 * LARGEST_VARIED:
                tried.append(shapes)
                yield Variant(self._described(Varied.SHAPE, "", shapes, size), functools.partial(self._made, shapes))

    def _other_shapes(self) -> Iterator[tuple[Shapes, int | None]]:
        base, sizes = self._base, self._sizes()[:_MOST_SIZES]
        for size in sizes:
            yield _replaced(base, {size: size + 1}), size
            yield _replaced(base, {size: (size // TILE + 1) * TILE}), size
        yield _replaced(base, {size: size + 1 for size in sizes if size not in self._kept_sizes}), None
        if 1 not in self._fixed:  # a batch of one
            batch = {name: (2, *dims[1:]) if len(dims) > 1 and dims[0] == 1 else dims for name, dims in base.items()}
            yield batch, None
        # Equal sizes can hide which of them a fake takes.
        places = [
            (name, axis) for name, shape in base.items() for axis in range(-len(shape), 0) if shape[axis] in sizes
        ]
        lengths = [base[name][axis] for name, axis in places]
        repeated = [(name, axis) for name, axis in places if lengths.count(base[name][axis]) > 1]
        for name, axis in repeated[:_MOST_SINGLED_OUT]:
            grown = list(base[name])
            grown[axis] += 1
            yield {other: tuple(grown) if shape == base[name] else shape for other, shape in base.items()}, None
            yield {**base, name: tuple(grown)}, None


def smaller_calls(subject: Subject, call: Call) -> Iterator[Call]:
    """Yield the call with one size cut down, the smallest first. With indices among the inputs there is none."""
    tensors = [value for _, value in subject.named_inputs(call) if isinstance(value, torch.Tensor) and is_plain(value)]
    if any(map(may_be_index, tensors)):
        return
    for size in sorted({size for tensor in tensors for size in tensor.shape}, reverse=True):
        for smaller in (smaller for smaller in (1, *(2**power + 1 for power in range(12))) if smaller < size):

            def cut(tensor: torch.Tensor, size: int = size, smaller: int = smaller) -> torch.Tensor:
                shape = tuple(smaller if length == size else length for length in tensor.shape)
                return like(tensor, resized(tensor.detach(), shape)) if is_plain(tensor) else tensor

            yield _converted(call, cut)


def _may_be_labels(tensor: torch.Tensor) -> bool:
    return tensor.dtype is torch.int64 and tensor.numel() > 1


def _with_ignored_label(tensor: torch.Tensor) -> torch.Tensor:
    twin = tensor.clone()
    if _may_be_labels(tensor):
        twin[(-1,) * tensor.dim()] = IGNORED_LABEL
    return twin


def _replaced(shapes: Shapes, sizes: Mapping[int, int]) -> Shapes:
    return {name: tuple(sizes.get(size, size) for size in shape) for name, shape in shapes.items()}


def _is_float(tensor: torch.Tensor) -> bool:
    is_dense = is_plain(tensor) and torch.empty_like(tensor, device="meta").stride() == tensor.stride()
    return is_dense and tensor.is_floating_point() and packed_as_uint8(tensor) is tensor


def _converted(call: Call, convert: Convert) -> Call:
    return Call(*map_tensors(convert, (tuple(call.args), dict(call.kwargs))))
