"""Infers the body of a fake from the outputs of real calls."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...model.fixing import DEVICE, Sample
from ...model.kernels import Layout, Returned, Varied
from ..reasons import Declined, Reason
from .sizes import Column, Formula, Solver, columns, parameter_of

_RANKS, _LAYOUTS = "the ranks", "the layouts"
"""These can be held fixed like settings: each tensor's number of dimensions, and which tensors are not contiguous."""


class Unbacked(NamedTuple):
    """Names a data-dependent size, with the output and the dimension in which it first appears."""

    name: str
    output: int
    dim: int


@dataclass(frozen=True)
class Fake:
    result: tuple[str, ...]
    """This holds one expression for each output."""
    returned: Returned
    assumptions: tuple[str, ...] = ()
    """These conditions held in every sample, so each becomes a `torch._check`."""
    unbacked: tuple[Unbacked, ...] = ()
    has_constants: bool = False
    learned_from: int = 0
    confirmed_on: int = 0

    @property
    def evidence(self) -> str:
        return f"The fake was learned from {self.learned_from} calls, and held on {self.confirmed_on} with other sizes."

    @property
    def limit(self) -> str | None:
        conditions = " and ".join(f"`{condition}`" for condition in self.assumptions)
        return f"Compiling raises unless {conditions}, since nothing else could be confirmed." if conditions else None


def infer_fake(samples: Sequence[Sample]) -> Fake:
    """Return a fake for the samples. A setting that fits no formula is held at its value in the first, the example."""
    example = samples[0]
    if any(sample.contract.returned is Returned.OTHER for sample in samples if sample.kind is Varied.NOTHING):
        raise Declined(Reason.RESULT_TYPE, kind="something other than tensors")
    names = [*(name for name, value in example.settings.items() if value != "..."), _RANKS, _LAYOUTS]
    for held in (*(group for count in range(3) for group in itertools.combinations(names, count)), tuple(names)):
        kept = [sample for sample in samples if all(_setting(sample, name) == _setting(example, name) for name in held)]
        keeps_examples = all(sample in kept for sample in samples if sample.kind is Varied.NOTHING)
        if keeps_examples and (fake := _Fit(kept).fake(holds_layouts=_LAYOUTS in held)):
            return fake
    raise Declined(Reason.NO_SHAPE_RULE)


def layout_condition(label: str, layout: Layout) -> str:
    permuted = "" if layout.is_contiguous else f".permute({', '.join(map(str, layout.order))})"
    return f"{label}{permuted}.is_contiguous()"


def _setting(sample: Sample, name: str) -> object:
    if name == _RANKS:
        return {parameter_of(label): len(layout.shape) for label, layout in sample.tensors.items()}
    if name == _LAYOUTS:
        return {label: layout.order for label, layout in sample.tensors.items() if not layout.is_contiguous}
    return sample.settings.get(name)


class _NoFit(Exception):
    pass


class _Fit:
    def __init__(self, samples: Sequence[Sample]) -> None:
        held_out = [sample for sample in samples if sample.kind is Varied.HELD_OUT]
        held_out = held_out or [sample for sample in samples if sample.kind is Varied.TIED_SIZES][2::3]
        learned = [sample for sample in samples if not any(sample is other for other in held_out)]
        self._samples, self._learned, self._example = [*learned, *held_out], len(learned), samples[0]
        self._labels = [label for label in self._example.tensors if all(label in sample.tensors for sample in samples)]
        self._solver = Solver(self._samples, self._learned)
        self._formulas: list[Formula] = []
        self._unbacked: dict[Column, str] = {}

    def fake(self, *, holds_layouts: bool) -> Fake | None:
        example = self._example
        expected = example.contract.returned, len(example.contract.outputs)
        if any((sample.contract.returned, len(sample.contract.outputs)) != expected for sample in self._samples):
            return None
        try:
            result = tuple(
                self._output([sample.contract.outputs[at] for sample in self._samples])
                for at in range(len(example.contract.outputs))
            )
        except _NoFit:
            return None
        return Fake(
            result,
            example.contract.returned,
            (*self._assumptions(), *(layout_condition(*pair) for pair in example.tensors.items() if holds_layouts)),
            tuple(map(self._located, self._unbacked)),
            any(formula.has_constants for formula in self._formulas),
            self._learned,
            len(self._samples) - self._learned,
        )

    def _located(self, column: Column) -> Unbacked:
        places = (
            (at, dim)
            for at, output in enumerate(self._example.contract.outputs)
            for dim in range(-1, -len(output.shape) - 1, -1)
        )
        at, dim = next(
            (at, dim)
            for at, dim in places
            if tuple(sample.contract.outputs[at].shape[dim:][0] for sample in self._samples) == column
        )
        return Unbacked(self._unbacked[column], at, dim)

    def _inputs(self, label: str) -> list[Layout]:
        return [sample.tensors[label] for sample in self._samples]

    def _output(self, outputs: list[Layout]) -> str:
        def agrees(label: str, aspect: str) -> bool:
            given = [getattr(layout, aspect) for layout in self._inputs(label)]
            return given == [getattr(output, aspect) for output in outputs]

        labels = sorted(self._labels, key=lambda label: (not agrees(label, "shape"), not agrees(label, "dtype")))
        model = next((label for label in labels if agrees(label, "device")), labels[0])
        dtype = f"{model}.dtype" if agrees(model, "dtype") else self._dtype([output.dtype for output in outputs])
        named = (name for name, value in self._example.settings.items() if value == DEVICE + outputs[0].device)
        device = next(named, f"{model}.device" if agrees(model, "device") else f'"{outputs[0].device}"')
        options = "".join(
            f", {name}={source}"
            for name, source in (("dtype", dtype), ("device", device))
            if source != f"{model}.{name}"
        )
        is_contiguous = all(output.is_contiguous for output in outputs)
        for label in (label for label in labels if agrees(label, "shape")):
            if is_contiguous:
                return f"{model}.new_empty({label}.shape{options})"
            if all(output.is_dense_in(given.order) for output, given in zip(outputs, self._inputs(label), strict=True)):
                typed = options if label == model else f", dtype={dtype}, device={device}"
                return f"torch.empty_like({label}{typed})"
        shape = self._shape([output.shape for output in outputs])
        if is_contiguous:
            return f"{model}.new_empty({shape}{options})"
        if len({len(output.shape) for output in outputs}) > 1:
            raise _NoFit
        for order in dict.fromkeys(output.order for output in outputs):
            if all(output.is_dense_in(order) for output in outputs):
                return f"torch.empty_permuted({shape}, {order}, dtype={dtype}, device={device})"
        strides = _tuple([self._solved(column) for column in zip(*(output.strides for output in outputs), strict=True)])
        return f"{model}.new_empty_strided({shape}, {strides}{options})"

    def _shape(self, shapes: list[tuple[int, ...]]) -> str:
        for pair in itertools.combinations(self._labels, 2):
            given = [[layout.shape for layout in self._inputs(label)] for label in pair]
            if shapes not in given and list(map(_broadcast, *given)) == shapes:
                return f"torch.broadcast_shapes({pair[0]}.shape, {pair[1]}.shape)"
        if len(set(map(len, shapes))) == 1:
            return _tuple([self._size(column) for column in zip(*shapes, strict=True)])
        for label, dropped in itertools.product(self._labels, range(3)):
            leads = [layout.shape[: len(layout.shape) - dropped] for layout in self._inputs(label)]
            tails = [shape[len(lead) :] for shape, lead in zip(shapes, leads, strict=True)]
            is_prefix = all(shape[: len(lead)] == lead for shape, lead in zip(shapes, leads, strict=True))
            if is_prefix and len(set(map(len, tails))) == 1:
                lead = f"{label}.shape[:-{dropped}]" if dropped else f"{label}.shape"
                sizes = [self._size(column) for column in zip(*tails, strict=True)]
                return _tuple([f"*{lead}", *sizes]) if sizes else lead
        raise _NoFit

    def _size(self, column: Column) -> str:
        with_other_values = (at for at, sample in enumerate(self._samples) if sample.kind is Varied.VALUES)
        if any(column[at] != column[0] for at in with_other_values):
            return self._unbacked.setdefault(column, f"size{len(self._unbacked) + 1 if self._unbacked else ''}")
        return self._solved(column)

    def _solved(self, column: Column) -> str:
        if not (formula := self._solver.solve(column)):
            raise _NoFit
        self._formulas.append(formula)
        return formula.source

    def _dtype(self, dtypes: list[str]) -> str:
        given = {f"{label}.dtype": [layout.dtype for layout in self._inputs(label)] for label in self._labels}
        given |= {name: [sample.settings.get(name, "") for sample in self._samples] for name in self._example.settings}
        given[dtypes[0]] = [dtypes[0]] * len(dtypes)
        given["torch.float32"] = ["torch.float32"] * len(dtypes)
        promoted = {
            f"torch.promote_types({first}, {second})": list(map(_promoted, given[first], given[second]))
            for first, second in itertools.combinations(given, 2)
        }
        if found := next((source for source, values in (given | promoted).items() if values == dtypes), None):
            return found
        raise _NoFit

    def _assumptions(self) -> Iterator[str]:
        """Yield a condition for whatever never varied, since it could have shaped the result unseen."""
        example, measured = self._example, columns(self._samples)
        unvaried = {name: values[0] for name, values in measured.items() if len(set(values)) == 1}
        used = {name for formula in self._formulas for name in formula.uses}
        is_loose = any(formula.has_constants for formula in self._formulas) or bool(used & unvaried.keys())
        sizes = {name: size for name, size in measured.items() if ".shape[" in name and "[-" not in name}
        pins_sizes = is_loose or sizes.keys() <= unvaried.keys()
        by_rank: dict[int, list[str]] = {}
        for label in self._labels:
            is_indexed = any(name.startswith(f"{label}.shape[") for name in (*used, *(unvaried if pins_sizes else ())))
            if is_indexed and len({len(layout.shape) for layout in self._inputs(label)}) == 1:
                by_rank.setdefault(len(example.tensors[label].shape), []).append(f"{label}.dim()")
        yield from (" == ".join([*ranks, str(rank)]) for rank, ranks in by_rank.items())
        pairs = (pair for formula in self._formulas for pair in self._solver.ambiguous_pairs(formula))
        yield from dict.fromkeys(f"{a} == {b}" for a, b in pairs)
        if pins_sizes:
            yield from (f"{name} == {unvaried[name]}" for name in sizes if name in unvaried and "sum(" not in name)
        for name, value in example.settings.items():
            is_constant = all(sample.settings.get(name) == value for sample in self._samples)
            if is_constant and value != "..." and not value.startswith(DEVICE):
                yield f"{name} is None" if value == "None" else f"{name} == {value}"


_BY_WIDTH = ("torch.int32", "torch.int64", "torch.float16", "torch.bfloat16", "torch.float32", "torch.float64")


def _promoted(first: str, second: str) -> str:
    if {first, second} == {"torch.float16", "torch.bfloat16"}:
        return "torch.float32"
    return max(first, second, key=_BY_WIDTH.index) if first in _BY_WIDTH and second in _BY_WIDTH else ""


def _broadcast(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...] | None:
    pairs = list(itertools.zip_longest(first[::-1], second[::-1], fillvalue=1))[::-1]
    return tuple(map(max, pairs)) if all(a == b or 1 in (a, b) for a, b in pairs) else None


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"
