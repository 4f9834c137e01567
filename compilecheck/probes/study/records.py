"""What the original code does, kept for other processes to compare with."""

import functools
import operator
import os
import time
from dataclasses import dataclass
from typing import Any

import torch

from ..._torch import isolation
from ...model.events import Emit
from ...model.kernels import Label, Part, Variation, Varied
from ...model.studies import Recorded
from ...values import compare
from ...values.copying import map_tensors
from ...values.tensors import bits, is_plain, readable
from ..audit.exercise import summary
from ..audit.memory import ONES, ZEROS, Allocations, copy_into, holds_memory
from ..audit.variations import Variant, Variations
from ..breaks import MOST_CALLS_SURVEYED
from ..calls import Call
from ..observation import Observation, differences
from ..subject import Subject
from .trials import Trial, run_trials

_MOST_SECONDS, _MOST_BYTES = 5.0, 2**30
"""Past either, only one more call of each kind is recorded."""


def variants_of(subject: Subject) -> list[Variant]:
    """A trial's number is its place here, from one."""
    examples = range(min(len(subject.calls), MOST_CALLS_SURVEYED))
    return [
        *(Variant(Variation(), functools.partial(subject.calls.__getitem__, at)) for at in examples),
        *Variations(subject).all(),
    ]


def start_alike(subject: Subject, folder: str) -> None:
    """Give the examples and the parameters the values that they had in the first process. A seed may not do that."""
    named = ((f"{at} {name}", one) for at, call in enumerate(subject.calls) for name, one in subject.named_inputs(call))
    tensors = {name: one for name, one in (*named, *subject.kept.items()) if holds_memory(one)}
    if not os.path.exists(path := os.path.join(folder, "start.pt")):
        torch.save({name: bits(one).cpu().clone() for name, one in tensors.items()}, path)
    for name, values in torch.load(path, weights_only=True).items():
        if name in tensors and (own := bits(tensors[name].data)).shape == values.shape and own.dtype == values.dtype:
            copy_into(own, values.to(own.device))
    subject.keep_state()


@dataclass(frozen=True)
class Record:
    outputs: dict[Label, Any]
    afterwards: dict[Label, Any]
    gradients: dict[Label, torch.Tensor]
    undefined: dict[Label, torch.Tensor | None]
    """The elements that are so, or `None` for the whole."""

    @classmethod
    def load(cls, folder: str, trial: int) -> "Record":
        groups = torch.load(os.path.join(folder, f"{trial}.pt"), weights_only=True)
        return cls(*({Label(Part(part), path): value for part, path, value in group} for group in groups))

    def save(self, folder: str, trial: int) -> int:
        groups = [
            [(what.part.value, what.path, value) for what, value in group.items()] for group in vars(self).values()
        ]
        torch.save(groups, path := os.path.join(folder, f"{trial}.pt"))
        return os.path.getsize(path)

    def difference(self, seen: Observation) -> str | None:
        if self.gradients and seen.backward_error:
            return f"backward raises {summary(seen.backward_error)}"
        # Which tensors outlive a call is found by following references, and an edit can change those.
        expected, actual = (
            self._observation(self.outputs, self.afterwards, self.gradients),
            self._observation(*_portable(seen)),
        )
        found = differences(expected, actual, seen.estimated_tolerance())
        return f"{found[0].what} differs: {found[0].detail}" if found else None

    def _observation(self, *parts: dict[Label, Any]) -> Observation:
        outputs, afterwards, gradients = map(self._defined, parts)
        return Observation(outputs, afterwards, gradients=gradients, ran_backward=True)

    def _defined(self, values: dict[Label, Any]) -> dict[Label, Any]:
        defined = {}
        for what, value in values.items():
            mask = self.undefined.get(what)
            if mask is not None and getattr(value, "shape", None) == mask.shape:
                defined[what] = torch.where(mask, torch.zeros_like(value), value)
            elif mask is not None or what not in self.undefined:
                defined[what] = value
        return defined


class Recorder:
    def __init__(self, subject: Subject, folder: str, emit: Emit) -> None:
        self._subject, self._folder, self._emit = subject, folder, emit
        self._undefined_in_examples: set[Label] = set()
        self._kinds: set[Varied] = set()
        self._bytes, self._began = 0, time.monotonic()

    def run(self, first: int) -> None:
        start_alike(self._subject, self._folder)
        variants = enumerate(variants_of(self._subject), 1)
        run_trials((Trial(functools.partial(self._trial, *one)) for one in variants), first, self._emit)

    def _trial(self, number: int, variant: Variant) -> None:
        variation, is_example = variant.variation, variant.variation.kind is Varied.NOTHING
        is_costly = self._bytes > _MOST_BYTES or time.monotonic() - self._began > _MOST_SECONDS
        if is_costly and variation.kind in self._kinds and not is_example:
            return
        call = variant.make()
        try:
            first, second = (observed(self._subject, call, byte) for byte in (ZEROS, ONES))
        except Exception:
            return  # the original refuses these inputs
        record = Record(*_portable(first), _undefined(first, second))
        if is_example:
            self._undefined_in_examples.update(record.undefined)
            self._began = time.monotonic()  # a first call may build for a long time
        elif record.undefined.keys() - self._undefined_in_examples:
            return
        if variation.kind is Varied.LAYOUT and not _ignores_layout(self._subject, call, record):
            return
        self._kinds.add(variation.kind)
        self._bytes += record.save(self._folder, number)
        is_undefined = all(what in record.undefined and record.undefined[what] is None for what in first.outputs)
        facts = first.ran_backward, tuple(record.undefined), is_undefined
        self._emit(Recorded(number, variation.kind, variation.description, variation.size, *facts))


def observed(subject: Subject, call: Call, byte: int) -> Observation:
    allocations = Allocations(byte, guard=True)

    def run(*args: Any, **kwargs: Any) -> Any:
        with allocations:
            return subject.target(*args, **kwargs)

    with isolation.uncompiled():
        seen = subject.observe(run, call, around_backward=allocations)
    if all(call is not example for example in subject.calls) and any(block.damage() for block in allocations.guarded):
        raise OverflowError("a kernel writes outside a tensor")
    return seen


def _ignores_layout(subject: Subject, call: Call, kept: Record) -> bool:
    """A kernel that takes no notice of strides has no well-defined result on any layout but its own."""

    def dense(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.is_contiguous() else tensor.detach().contiguous().requires_grad_(tensor.requires_grad)

    try:
        return not kept.difference(observed(subject, Call(*map_tensors(dense, (call.args, call.kwargs))), ZEROS))
    except Exception:
        return False


def _undefined(first: Observation, second: Observation) -> dict[Label, torch.Tensor | None]:
    ours, theirs = (functools.reduce(operator.or_, _portable(seen)) for seen in (first, second))
    undefined: dict[Label, torch.Tensor | None] = {}
    for difference in compare.differences(ours, theirs, first.estimated_tolerance()):
        one, other = ours.get(difference.what), theirs.get(difference.what)
        is_partial = isinstance(one, torch.Tensor) and getattr(other, "shape", None) == one.shape and is_plain(one)
        mask: Any = one != other if is_partial else None
        undefined[difference.what] = None if mask is None or mask.all() else mask
    return undefined


def _portable(seen: Observation) -> tuple[dict[Label, Any], dict[Label, Any], dict[Label, Any]]:
    """Return the outputs, the tensors afterwards and the gradients, in a form that another process can load."""

    def loadable(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = readable(value.detach())
            return value.cpu().clone() if is_plain(value) else f"a {type(value).__name__} {list(value.shape)}"
        return value if type(value) in (bool, int, float, str, bytes, type(None)) else f"a {type(value).__name__}"

    # An unnamed tensor goes by its `id`, which is another in each process.
    labels = (Label(what.part, str(at)) if what.path.isdigit() else what for at, what in enumerate(seen.gradients))
    gradients = dict(zip(labels, seen.gradients.values(), strict=True))
    return (
        {what: loadable(value) for what, value in seen.outputs.items()},
        {what: "as it was" if what in seen.untouched else loadable(one) for what, one in seen.afterwards.items()},
        {what: gradient.cpu().to_dense() for what, gradient in gradients.items()},
    )
