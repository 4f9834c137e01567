"""Varies the arguments of one call of a kernel, in ways that its caller may never produce."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..model.kernels import Variation, Varied
from ..values.copying import map_tensors
from ..values.tensors import is_plain, packed_as_uint8
from .call import KernelCall, labelled_tensors
from .layouts import LARGEST_VARIED, interleaved, padded, resized, transposed
from .memory import may_be_index
from .randomness import SEED
from .sizes import sizes_fixed_by_indices

Arguments = Mapping[str, Any]
Shapes = Mapping[str, tuple[int, ...]]
MOST_FLAGS = 4
_MOST_SIZES = 6
_MOST_TENSORS = 8
_PAST_THRESHOLDS = (300, 1100, 4200)
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}
_OTHER_DTYPE = {**_WIDER, torch.float64: torch.float32, torch.int32: torch.int64, torch.int64: torch.int32}


@dataclass(frozen=True)
class ArgumentVariation:
    """Describes other arguments for a kernel, which are made only when they are needed."""

    kind: Varied
    make: Callable[[], Arguments]
    argument: str = ""
    growth: float = 1.0

    def applied_to(self, call: KernelCall) -> KernelCall:
        return call.varied(self.make(), Variation(self.kind, argument=self.argument, from_caller=False))


def tensors_among(arguments: Arguments) -> dict[str, torch.Tensor]:
    return {label.path: tensor for label, tensor in labelled_tensors(arguments).items()}


def flags_of(call: KernelCall) -> list[str]:
    return [name for name, value in call.arguments.items() if type(value) is bool]


def with_flipped_flags(call: KernelCall) -> Iterator[KernelCall]:
    for name in flags_of(call)[:MOST_FLAGS]:
        flipped = {**call.arguments, name: not call.arguments[name]}
        yield call.varied(flipped, Variation(Varied.SETTING, f"`{name}={flipped[name]}`", from_caller=False))


def with_larger_values(call: KernelCall) -> KernelCall:
    """Return the call with larger floats of either sign. A whole number may be an index, so it barely moves."""

    def changed(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point() or packed_as_uint8(tensor) is not tensor:
            return tensor
        values = tensor.float()
        noise = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(SEED), device="cpu").to(tensor.device)
        return _refilled(
            tensor, torch.where(values == values.round(), values + noise / 4, values * (2 * noise - 1) * 8)
        )

    variation = Variation(Varied.VALUES, "larger values of either sign in its arguments", from_caller=False)
    return call.varied(map_tensors(changed, dict(call.arguments)), variation)


class ArgumentVariations:
    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        self._tensors = {label: tensor for label, tensor in tensors_among(arguments).items() if is_plain(tensor)}
        self._shapes = {label: tuple(tensor.shape) for label, tensor in self._tensors.items()}
        self._has_indices = any(map(may_be_index, self._tensors.values()))
        self._labels = list(self._tensors)[:_MOST_TENSORS]

    def for_writes(self) -> Iterator[ArgumentVariation]:
        """Yield the variations that reveal writes, which is all that matters for a function that returns nothing."""
        yield from self._values()
        yield from self._layouts()
        for name, value in self._arguments.items():
            if type(value) is int:
                yield ArgumentVariation(
                    Varied.FRACTION, functools.partial(dict, {**self._arguments, name: value + 0.5}), name
                )
        yield from (flag for flag in self._settings() if isinstance(self._arguments.get(flag.argument), bool))
        for size in self._sizes():
            for other in dict.fromkeys([*(size + 2**power for power in range(7)), 2 * size, 3 * size]):
                yield from self._tied(Varied.TIED_SIZES, {size: other})
        for first, rest in ((1, 1), (2, 1), (1, 2), (3, 1)) if len(self._sizes()) > 1 else ():
            yield from self._tied(
                Varied.TIED_SIZES, {size: size + (rest if at else first) for at, size in enumerate(self._sizes())}
            )

    def for_outputs(self) -> Iterator[ArgumentVariation]:
        generator, sizes = random.Random(SEED), self._sizes()
        for size in sizes:
            smaller = () if self._has_indices else (1, 2, size - 1, size // 2)
            larger = (
                size + 3,
                *(multiple + odd for multiple in map(size.__mul__, self._factors(size)) for odd in (0, 1)),
            )
            for other in dict.fromkeys(other for other in (*smaller, *larger) if other > 0):
                yield from self._tied(Varied.TIED_SIZES, {size: other})
        yield from self._single_sizes()
        yield from (other for other in self._settings() if not isinstance(self._arguments.get(other.argument), bool))
        yield from self._ranks()
        yield from self._dtypes()
        for group in dict.fromkeys([*((size,) for size in sizes), tuple(sizes)]):
            yield from self._tied(Varied.HELD_OUT, {size: size + generator.randrange(17, 32) for size in group})
            yield from self._tied(Varied.HELD_OUT, {size: size * generator.choice((5, 6, 7)) for size in group})

    @staticmethod
    def _factors(size: int) -> list[int]:
        return [threshold // max(size, 1) + 1 for threshold in _PAST_THRESHOLDS if threshold > size]

    def _sizes(self) -> list[int]:
        fixed = sizes_fixed_by_indices(self._tensors.values())
        sizes = dict.fromkeys(size for shape in self._shapes.values() for size in shape)
        return [size for size in sizes if size > 1 and size not in fixed][:_MOST_SIZES]

    def _tied(self, kind: Varied, sizes: Mapping[int, int]) -> Iterator[ArgumentVariation]:
        shapes = {label: tuple(sizes.get(size, size) for size in shape) for label, shape in self._shapes.items()}
        return self._reshaped(kind, shapes)

    def _single_sizes(self) -> Iterator[ArgumentVariation]:
        """Vary one size at a time. Equal sizes hide which of them an output takes, and a size of 1 may be broadcast."""
        sizes = [size for shape in self._shapes.values() for size in shape]
        for label in self._labels:
            shape = self._shapes[label]
            twins = [other for other in self._shapes if self._shapes[other] == shape]
            for axis, size in enumerate(shape):
                others = (
                    size + 1,
                    3 * size,
                    *(size * factor for factor in self._factors(size)[::2]),
                    *([] if self._has_indices else [1]),
                )
                groups = dict.fromkeys([(label,), *([tuple(twins)] if label == twins[0] else [])])
                for group, other in itertools.product(groups, others) if sizes.count(size) > 1 or size == 1 else ():
                    changed = dict.fromkeys(group, (*shape[:axis], other, *shape[axis + 1 :]))
                    yield from self._reshaped(Varied.SHAPE, {**self._shapes, **changed})

    def _reshaped(self, kind: Varied, shapes: Shapes) -> Iterator[ArgumentVariation]:
        before, after = (sum(map(math.prod, each.values())) for each in (self._shapes, shapes))
        if shapes != self._shapes and after <= max(LARGEST_VARIED, 3 * before):
            yield ArgumentVariation(kind, functools.partial(self._with_shapes, shapes), growth=after / max(before, 1))

    def _with_shapes(self, shapes: Shapes) -> Arguments:
        return self._following(self._converted(lambda label, tensor: resized(tensor, shapes[label])))

    def _following(self, arguments: Arguments) -> Arguments:
        """Update each integer that was a size, a stride or a number of rows or elements to match the new tensors."""
        measures: dict[int, int] = {}
        getters = (lambda arg: arg.shape, lambda arg: (arg.numel(), arg.shape[:-1].numel()), lambda arg: arg.stride())
        for measure in getters:
            for label, new in tensors_among(arguments).items():
                pairs = zip(measure(self._tensors.get(label, new))[::-1], measure(new)[::-1], strict=False)
                measures = {old: now for old, now in pairs if old > 1} | measures
        return {name: measures.get(value, value) if type(value) is int else value for name, value in arguments.items()}

    def _converted(self, convert: Callable[[str, torch.Tensor], torch.Tensor], only: str | None = None) -> Arguments:
        labels = {id(tensor): label for label, tensor in self._tensors.items() if only in (None, label)}
        converted: Arguments = map_tensors(
            lambda tensor: convert(labels[id(tensor)], tensor) if id(tensor) in labels else tensor,
            dict(self._arguments),
        )
        return converted

    def _values(self) -> Iterator[ArgumentVariation]:
        """Vary the values. A write goes unseen if the buffer already holds the answer, and sizes may depend on them."""
        for change in (_negated, _scattered, _enlarged, _zeroed, _extreme):
            yield ArgumentVariation(Varied.VALUES, functools.partial(self._converted, change))
        for label in self._labels if len(self._labels) > 1 else ():
            for change in (_scattered, _zeroed, _extreme):
                yield ArgumentVariation(Varied.VALUES, functools.partial(self._converted, change, label), label)

    def _layouts(self) -> Iterator[ArgumentVariation]:
        for label, lay_out in ((label, how) for label in self._labels for how in (transposed, interleaved, padded)):
            tensor = self._tensors[label]
            if tensor.numel() > 1 and (tensor.dim() > 1 or lay_out is interleaved):
                convert = functools.partial(lambda how, _, original: how(original), lay_out)
                yield ArgumentVariation(Varied.LAYOUT, functools.partial(self._converted, convert, label), label)

    def _settings(self) -> Iterator[ArgumentVariation]:
        for name, value in self._arguments.items():
            for other in _neighbours(value):
                yield ArgumentVariation(Varied.SETTING, functools.partial(dict, {**self._arguments, name: other}), name)

    def _ranks(self) -> Iterator[ArgumentVariation]:
        def batched(group: tuple[str, ...], count: int) -> Arguments:
            lay_out = transposed if count == 4 else torch.Tensor.contiguous
            return self._following(
                self._converted(lambda at, tensor: lay_out(torch.stack([tensor] * count)) if at in group else tensor)
            )

        elements = sum(map(math.prod, self._shapes.values()))
        highest = max(map(len, self._shapes.values()), default=0)
        widest = tuple(label for label, shape in self._shapes.items() if len(shape) == highest)
        for group in dict.fromkeys([widest, widest[:1]]):
            for count in (2, 3, 4, *(size for size in _PAST_THRESHOLDS[::2] if size * elements < LARGEST_VARIED // 4)):
                yield ArgumentVariation(Varied.RANK, functools.partial(batched, group, count), growth=count)

    def _dtypes(self) -> Iterator[ArgumentVariation]:
        def at_least_float32(_: str, tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(_OTHER_DTYPE.get(tensor.dtype, tensor.dtype))

        def halved(_: str, tensor: torch.Tensor) -> torch.Tensor:
            return tensor.half() if tensor.is_floating_point() and tensor.nbytes < 2**16 else tensor

        for change in (at_least_float32, halved):
            for only in (None, *(self._labels if len(self._labels) > 1 else ())):
                yield ArgumentVariation(Varied.DTYPE, functools.partial(self._converted, change, only))


def _neighbours(value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        nearby = dict.fromkeys((value + 1, value - 1, 2 * value, 3 * value + 2, 3, 1))
        return [number for number in nearby if number != value and (number or abs(value) == 1)]
    if isinstance(value, float):
        return [2 * value + 1, 3 * value + 0.5]
    if isinstance(value, torch.dtype):
        return [_OTHER_DTYPE.get(value, torch.float32)]
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        return [[*value, value[0].clone()], [*value, value[-1].clone(), value[0].clone()]]
    if isinstance(value, list | tuple) and all(type(item) is int for item in value):
        return [[*value[:at], item + step, *value[at + 1 :]] for at, item in enumerate(value) for step in (1, 4)]
    return []


def _refilled(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor).copy_(values)


def _has_arithmetic(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() and tensor.itemsize > 1)


def _negated(_: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype is torch.bool:
        return ~tensor
    return -tensor if _has_arithmetic(tensor) else _refilled(tensor, tensor.flip(list(range(tensor.dim()))))


def _scattered(_: str, tensor: torch.Tensor) -> torch.Tensor:
    """Return random values. Indices and lengths only shrink, so that they stay in range."""
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(SEED + 1), device="cpu")
    if tensor.dtype is torch.bool:
        return _refilled(tensor, noise > 0.5)
    if may_be_index(tensor):
        return tensor // 2
    return _refilled(tensor, noise if tensor.is_floating_point() else (noise * 20).abs())


def _enlarged(label: str, tensor: torch.Tensor) -> torch.Tensor:
    return _scattered(label, tensor) * 10_000 if _has_arithmetic(tensor) else tensor


def _zeroed(_: str, tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(tensor)


def _extreme(_: str, tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy that holds NaN, infinities and the largest floats, for which a kernel may set a flag."""
    if not _has_arithmetic(tensor):
        return tensor
    top, values = torch.finfo(tensor.dtype).max, tensor.flatten().clone()
    extremes = values.new_tensor([top, torch.nan, -top, torch.inf, -torch.inf][: len(values)])
    values[: len(extremes)] = extremes
    return _refilled(tensor, values.view(tensor.shape))
