"""Experiments on one function or op, from which `fix` infers its contract."""

import contextlib
import functools
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._torch import dispatch, isolation
from ...model.audit import Sharing, Variation, Varied
from ...model.events import Emit, Unchecked
from ...model.studies import DEVICE, Alteration, Declared, Layout, Returned, Sample
from ...values.compare import differences
from ...values.tensors import bits, is_plain
from ...values.walk import leaves
from ..audit.exercise import exercise, summary
from ..audit.memory import ONES, ZEROS, Communicates, holds_memory
from ..audit.specimen import Run, Specimen, describe_op
from ..audit.variations import Variant, Variations
from ..audit.watcher import MOST_PER_TRIAL, MOST_SIGNATURES
from ..breaks import MOST_CALLS_SURVEYED
from ..calls import Call
from ..subject import Subject
from .alterations import Alterations, Altered, tensors_among
from .capture import Capture, FunctionCall
from .trials import run_trials

_LONGEST_RUN = 0.25
"""Seconds. Larger inputs are not tried on a kernel that would then take longer."""
_OWN_SECONDS = 0.01
"""What a run takes apart from the kernel."""
_THROUGH_TARGET = {Varied.SHAPE: Alteration.ONE_SIZE, Varied.FLAG: Alteration.SETTING}
_FEW = 2
"""Variants of the target's inputs, for a slow kernel."""
_SOURCES = (bool, int, float, str, type(None), torch.dtype)


def study_contract(subject: Subject, capture: Capture, first: int, emit: Emit) -> None:
    with isolation.uncompiled():
        try:
            run_trials(_Study(subject, capture, emit).trials(reports_examples=not first), first, emit)
        except Communicates:
            emit(Unchecked("its contract", "it communicates with other ranks"))


class _Study:
    def __init__(self, subject: Subject, capture: Capture, emit: Emit) -> None:
        self._subject, self._capture, self._emit = subject, capture, emit

    def trials(self, reports_examples: bool) -> Iterator[Callable[[], None]]:
        examples = [one for call in self._subject.calls[:MOST_CALLS_SURVEYED] for one in self._caught(call)]
        if not examples or not all(map(is_plain, examples[0].tensors.values())):
            self._emit(Unchecked("its contract", "it was not called with ordinary dense tensors"))
            return
        self._example = example = examples[0]
        try:
            example.run(ZEROS)  # which may still build something
            self._reference = example.run(ZEROS)
            seconds = min(timeit.repeat(functools.partial(example.run, ZEROS), number=1, repeat=2)) - _OWN_SECONDS
        except Exception as error:
            self._emit(
                Unchecked("its contract", f"called again on copies of its arguments, it raises {summary(error)}")
            )
            return
        self._unsettled = self._differing(example, self._reference, example.run(ONES))
        if reports_examples:
            self._emit(self._capture.entanglement(example, self._hidden_inputs()))
            if not isinstance(example, FunctionCall):
                op, keywords = describe_op(example.op, self._subject.describer), dispatch.keyword_only(example.op)
                self._emit(Declared(op, tuple(example.arguments), tuple(keywords), dispatch.defaults(example.op)))
            for specimen in examples[:MOST_SIGNATURES]:
                self._sample(specimen, Alteration.NONE)
        alterations = Alterations(example.arguments)
        altered = [
            *alterations.for_writes(),
            *(alterations.for_outputs() if self._reference.result is not None else ()),
        ]
        # Skipped in the trial rather than here, so that the numbers are the same in each process.
        yield from (functools.partial(self._alter, one, seconds) for one in altered)
        variants = Variations(self._subject).all()
        variants = [one for one in variants if one.variation.kind in _THROUGH_TARGET]
        yield from (functools.partial(self._vary, one) for one in variants[: None if seconds < 0 else _FEW])

    def _caught(self, call: Call, most: int = MOST_SIGNATURES) -> list[Specimen]:
        caught: list[Specimen] = []
        exercise(self._subject, call, self._capture.catching(caught, most, self._subject.kept))
        return caught

    def _hidden_inputs(self) -> tuple[str, ...]:
        """The tensors that it reads without being given them, as through a stored address."""

        def reads(names: list[str]) -> bool:
            with self._subject.fresh(Call()), contextlib.suppress(Exception):
                for name in names:
                    self._subject.kept[name].data.add_(1)
                return bool(self._differing(self._example, self._reference, self._example.run(ZEROS)) - self._unsettled)
            return False

        names = [name for name, one in self._subject.kept.items() if one.is_floating_point() and one.is_contiguous()]
        if not names or not reads(names):
            return ()
        while len(names) > 1:
            first, rest = names[: len(names) // 2], names[len(names) // 2 :]
            names = first if reads(first) else rest
        return tuple(names)

    def _alter(self, altered: Altered, seconds: float) -> None:
        if altered.growth <= 3 or altered.alteration is Alteration.HELD_OUT or seconds * altered.growth < _LONGEST_RUN:
            self._sample(self._example.with_arguments(altered.make(), Variation()), altered.alteration, altered.label)

    def _vary(self, variant: Variant) -> None:
        """The target computes whatever sizes go with its tensors', which the alterations can only guess."""
        for specimen in self._caught(variant.make(), MOST_PER_TRIAL):
            self._sample(specimen, _THROUGH_TARGET[variant.variation.kind])

    def _sample(self, specimen: Specimen, alteration: Alteration, label: str = "") -> None:
        try:
            run, again = specimen.run(ZEROS), specimen.run(ONES)
        except Exception:
            return  # it refuses these arguments
        outputs = [value for value in run.outputs.values() if isinstance(value, torch.Tensor) and is_plain(value)]
        is_faulty = bool(run.overruns or self._differing(specimen, run, again) - self._unsettled)
        itself = {f"`{label}`"} if alteration is Alteration.VALUES else set()
        is_compared = bool(label) and alteration in (Alteration.LAYOUT, Alteration.VALUES)
        tensors = tensors_among(specimen.arguments)
        self._emit(
            Sample(
                alteration,
                {name: _layout(tensor) for name, tensor in tensors.items()},
                dict(_settings(specimen.arguments)),
                _returned(run.result),
                tuple(map(_layout, outputs)),
                label,
                tuple(label.strip("`") for label in _written(specimen, run, again)),
                _shared(run, again),
                returned_input=_returned_input(run),
                is_blank=all(bool((bits(one) == bits(one).flatten()[:1]).all()) for one in outputs),
                is_faulty=is_faulty,
                differs=is_compared
                and bool(self._differing(specimen, self._reference, run) - self._unsettled - itself),
                draws_random_numbers=run.drew_random_numbers,
            )
        )

    @staticmethod
    def _differing(specimen: Specimen, first: Run, second: Run) -> set[str]:
        found = differences(first.values, second.values, specimen.tolerance.loosened())
        return {difference.what for difference in found}


def _written(specimen: Specimen, on_zeros: Run, on_ones: Run) -> list[str]:
    """A blank argument that was refilled with zeros differs from the original without having been written."""
    changed = [one for one in on_zeros.written if one not in specimen.blank or bits(on_zeros.arguments[one]).any()]
    return list(dict.fromkeys([*on_ones.written, *changed]))


def _shared(run: Run, again: Run) -> tuple[int, ...]:
    reused = {dispatch.storage_of(one) for one in again.outputs.values() if holds_memory(one)}
    aliased = {label for label, _, _ in run.aliases}
    return tuple(
        place
        for place, (label, one) in enumerate(run.outputs.items())
        if label in aliased or (holds_memory(one) and dispatch.storage_of(one) in reused)
    )


def _returned_input(run: Run) -> str | None:
    for _, sharing, label in run.aliases:
        if sharing is Sharing.INPUT and run.result is run.arguments.get(label):
            return label.strip("`")
    return None


def _layout(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tuple(tensor.stride()), str(tensor.dtype), tensor.device.type)


def _settings(arguments: Any) -> Iterator[tuple[str, str]]:
    for name, value in arguments.items():
        is_sequence = isinstance(value, list | tuple)
        if is_sequence:
            yield f"len({name})", str(len(value))
        for label, leaf in leaves(value, name) if is_sequence else [(name, value)]:
            if isinstance(leaf, torch.device):
                yield label, f"{DEVICE}{leaf.type}"
            elif not isinstance(leaf, torch.Tensor):
                yield label, repr(leaf) if type(leaf) in _SOURCES else "..."


def _returned(result: object) -> Returned:
    if result is None:
        return Returned.NOTHING
    items = result if isinstance(result, list | tuple) else [result]
    if not (items and all(isinstance(item, torch.Tensor) and is_plain(item) for item in items)):
        return Returned.OTHER
    kinds: dict[type, Returned] = {list: Returned.LIST, tuple: Returned.TUPLE}
    return Returned.TENSOR if isinstance(result, torch.Tensor) else kinds.get(type(result), Returned.OTHER)
