"""Recording what the original code does, and holding a changed copy to that."""

import contextlib
import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..._torch import entry, isolation
from ..._torch.dispatch import Arguments, Interceptor, Overload
from ...model.audit import Variation, Varied
from ...model.events import Emit
from ...model.studies import Launched, Recorded, Replayed, Study
from ..audit.exercise import summary
from ..audit.memory import ONES, ZEROS, Allocations
from ..audit.variations import Variant, Variations
from ..breaks import MOST_CALLS_SURVEYED
from ..calls import Call
from ..compare import Precision, coarsest, comparable, differences
from ..subject import Observation, Subject
from ..tensors import is_plain, map_tensors
from .trials import run_trials

_KEPT = "after the call"
_UNNAMED = re.compile(r"the tensor at 0x\w+")


def variants_of(subject: Subject) -> list[Variant]:
    """A trial's number is its place here, from one."""
    examples = range(min(len(subject.calls), MOST_CALLS_SURVEYED))
    return [
        *(Variant(Variation(), functools.partial(subject.calls.__getitem__, at)) for at in examples),
        *Variations(subject).all(),
    ]


@dataclass(frozen=True)
class _Record:
    values: dict[str, Any]
    gradients: dict[str, torch.Tensor]
    undefined: dict[str, torch.Tensor | None]
    """The elements that are so, or `None` for the whole."""

    def difference(self, seen: Observation) -> str | None:
        if self.gradients and seen.backward_error:
            return f"backward raises {summary(seen.backward_error)}"
        values, gradients = _portable(seen)
        # Which tensors outlive a call is found by following references, and an edit can change those.
        kept = {what for what in self.values.keys() ^ values.keys() if what.endswith(_KEPT)}
        expected = Observation(self._defined(self.values, kept), self._defined(self.gradients, kept), ran_backward=True)
        actual = Observation(self._defined(values, kept), self._defined(gradients, kept))
        found = differences(expected, actual, _precision(seen))
        return f"{found[0].what} differs: {found[0].detail}" if found else None

    def _defined(self, values: dict[str, Any], left_out: set[str]) -> dict[str, Any]:
        defined = {}
        for what, value in values.items():
            mask = self.undefined.get(what)
            if mask is not None and getattr(value, "shape", None) == mask.shape:
                defined[what] = torch.where(mask, torch.zeros_like(value), value)
            elif what not in left_out and (mask is not None or what not in self.undefined):
                defined[what] = value
        return defined


def record(subject: Subject, study: Study, emit: Emit) -> None:
    def trial(number: int, variant: Variant) -> None:
        kind, call = variant.variation.kind, variant.make()
        try:
            first, second, third = (_observed(subject, call, byte) for byte in (ZEROS, ONES, ZEROS))
        except Exception:
            return  # the original refuses these inputs
        undefined = _undefined(first, second) | _undefined(first, third)
        if kind is Varied.NOTHING:
            undefined_in_examples.update(undefined)
        elif undefined.keys() - undefined_in_examples:
            return
        kept = _Record(*_portable(first), undefined)
        if kind is Varied.LAYOUT and not _ignores_layout(subject, call, kept):
            return
        torch.save(vars(kept), _path(study, number))
        variation = variant.variation
        outputs = [what for what in first.values if not what.endswith(_KEPT)]
        is_undefined = all(what in undefined and undefined[what] is None for what in outputs)
        emit(
            Recorded(
                number,
                kind.value,
                variation.description,
                variation.size,
                first.ran_backward,
                tuple(undefined),
                is_undefined,
            )
        )

    undefined_in_examples: set[str] = set()
    variants = enumerate(variants_of(subject), 1)
    run_trials((functools.partial(trial, *numbered) for numbered in variants), study.first, emit)


def replay(subject: Subject, study: Study, emit: Emit, scratch: str) -> None:
    variants = variants_of(subject)

    def hold(number: int, run: Callable[[Call], Observation], how: str = "") -> None:
        kept = _Record(**torch.load(_path(study, number), weights_only=True))
        try:
            difference = kept.difference(run(variants[number - 1].make()))
        except Exception as error:
            difference = f"it raises {summary(error)}"
        emit(Replayed(number, difference and how + difference))

    def compile_cold() -> None:
        """Before any uncompiled call, since that would build whatever is lazy."""
        counter = _Counter()
        with isolation.fresh_graph_caches(scratch), isolation.fresh_dynamo(), isolation.quiet():
            compiled = entry.compile_apart(subject.target, backend=entry.running_under("aot_eager", counter))
            for _ in range(2):
                counter.calls.clear()
                hold(study.trials[0], functools.partial(subject.observe, compiled), "compiled, ")
        compiled_calls, counter.calls = counter.calls, Counter()
        with subject.fresh(variants[study.trials[0] - 1].make()) as call, _uncompiled(), counter:
            subject.target(*call.args, **call.kwargs)
        for op in study.ops:
            emit(Launched(op, counter.calls[op], compiled_calls[op]))

    uncompiled = functools.partial(_observed, subject, byte=ZEROS)
    trials = [functools.partial(hold, number, uncompiled) for number in study.trials]
    run_trials([compile_cold, *trials] if study.compiles else trials, study.first, emit)


class _Counter(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()

    def on_custom_op(self, op: Overload, arguments: Arguments) -> Any:
        self.calls[op.name()] += 1
        return super().on_custom_op(op, arguments)

    def on_wrapped_op(self, op: Overload) -> None:
        self.calls[op.name()] += 1


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"), isolation.quiet():
        yield


def _observed(subject: Subject, call: Call, byte: int) -> Observation:
    allocations = Allocations(byte, guard=True)

    def run(*args: Any, **kwargs: Any) -> Any:
        with allocations:
            return subject.target(*args, **kwargs)

    with _uncompiled():
        seen = subject.observe(run, call, around_backward=allocations)
    if all(call is not example for example in subject.calls) and any(block.damage() for block in allocations.guarded):
        raise OverflowError("a kernel writes outside a tensor")
    return seen


def _ignores_layout(subject: Subject, call: Call, kept: _Record) -> bool:
    """A kernel that takes no notice of strides has no well-defined result on any layout but its own."""

    def dense(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.is_contiguous() else tensor.detach().contiguous().requires_grad_(tensor.requires_grad)

    try:
        return not kept.difference(_observed(subject, Call(*map_tensors(dense, (call.args, call.kwargs))), ZEROS))
    except Exception:
        return False


def _undefined(first: Observation, second: Observation) -> dict[str, torch.Tensor | None]:
    (values, gradients), (other_values, other_gradients) = _portable(first), _portable(second)
    ours, theirs = values | gradients, other_values | other_gradients
    undefined: dict[str, torch.Tensor | None] = {}
    for difference in differences(Observation(ours), Observation(theirs), _precision(first)):
        one, other = ours.get(difference.what), theirs.get(difference.what)
        is_partial = isinstance(one, torch.Tensor) and getattr(other, "shape", None) == one.shape and is_plain(one)
        mask: Any = one != other if is_partial else None
        undefined[difference.what] = None if mask is None or mask.all() else mask
    return undefined


def _precision(seen: Observation) -> Precision:
    return coarsest((), seen.values)


def _portable(seen: Observation) -> tuple[dict[str, Any], dict[str, Any]]:
    """What another process can load, under names that it would give too."""

    def loadable(value: Any) -> Any:
        if isinstance(value := comparable(value), torch.Tensor):
            return value.detach().cpu().clone() if is_plain(value) else f"a {type(value).__name__} {list(value.shape)}"
        return value if type(value) in (bool, int, float, str, bytes, type(None)) else f"a {type(value).__name__}"

    gradients = {_UNNAMED.sub(f"tensor {at}", what): one for at, (what, one) in enumerate(seen.gradients.items())}
    return {what: loadable(one) for what, one in seen.values.items()}, {
        what: one.cpu().to_dense() for what, one in gradients.items()
    }


def _path(study: Study, number: int) -> str:
    return os.path.join(study.folder, f"{number}.pt")
