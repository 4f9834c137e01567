"""Records what the original code returns, and compares an edited copy with that in another process."""

import functools
import operator
import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..._torch import custom_ops, entry, isolation
from ...kernels.memory import ONES, ZEROS, Allocations, copy_into, holds_memory, with_band_after
from ...model.events import Emit
from ...model.fixing import Launched, Recorded, Replayed
from ...model.kernels import Label, Part, Variation, Varied
from ...model.log import log_error, may_raise
from ...model.request import CompileOptions, ReplayTask, TraceRecordedTask
from ...values import compare
from ...values.copying import map_tensors
from ...values.tensors import bits, is_plain, packed_as_uint8
from ..audit.discovery import OpCounter
from ..target.calls import MOST_CALLS_EXPLORED, Call
from ..target.exercise import exercise, summary
from ..target.observation import Observation, differences
from ..target.subject import Subject
from ..target.variations import MOST_SHAPES_IF_LARGE, InputVariations, Variant
from ..trace import trace
from ..trials import Trial, run_trials

_MOST_SECONDS, _MOST_BYTES = 5.0, 2**30
"""Once either limit is passed, only one more call of each kind is recorded."""


def variants_of(subject: Subject) -> list[Variant]:
    """Return the example calls and their variants. A trial's number is its position here, counted from 1."""
    examples = range(min(len(subject.calls), MOST_CALLS_EXPLORED))
    return [
        *(Variant(Variation(), functools.partial(subject.calls.__getitem__, at)) for at in examples),
        *InputVariations(subject).all(every_shape=True),
    ]


def restore_first_values(subject: Subject, folder: str) -> None:
    """Give the examples and the parameters the values that they had in the first process. A seed may not do that."""
    named = ((f"{at} {name}", arg) for at, call in enumerate(subject.calls) for name, arg in subject.named_inputs(call))
    tensors = {name: value for name, value in (*named, *subject.kept.items()) if holds_memory(value)}
    if not os.path.exists(path := os.path.join(folder, "start.pt")):
        torch.save({name: bits(tensor).cpu().clone() for name, tensor in tensors.items()}, path)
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
    """Each mask marks the elements that are undefined. `None` means that the whole value is."""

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
        self._kinds: Counter[Varied] = Counter()
        self._bytes, self._began = 0, time.monotonic()

    def run(self, first: int) -> None:
        restore_first_values(self._subject, self._folder)
        variants = enumerate(variants_of(self._subject), 1)
        run_trials((Trial(functools.partial(self._trial, *numbered)) for numbered in variants), first, self._emit)

    def _trial(self, number: int, variant: Variant) -> None:
        variation, is_example = variant.variation, variant.variation.kind is Varied.NOTHING
        is_costly = self._bytes > _MOST_BYTES or time.monotonic() - self._began > _MOST_SECONDS
        if is_costly and variation.kind in self._kinds and not is_example:
            return
        if (
            self._subject.is_large
            and variation.kind is Varied.SHAPE
            and self._kinds[Varied.SHAPE] >= MOST_SHAPES_IF_LARGE
        ):
            return
        call = variant.make()
        runs = None
        with may_raise(f"The original with {variation.description or 'the example'}"):
            runs = [observed(self._subject, call, byte) for byte in (ZEROS, ONES)]
        if not runs:
            return
        first, second = runs
        record = Record(*_portable(first), _undefined(first, second))
        if is_example:
            self._undefined_in_examples.update(record.undefined)
            self._began = time.monotonic()  # a first call may build for a long time
        elif record.undefined.keys() - self._undefined_in_examples:
            return
        if variation.kind is Varied.LAYOUT and not _ignores_layout(self._subject, call, record):
            return
        self._kinds[variation.kind] += 1
        self._bytes += record.save(self._folder, number)
        is_undefined = all(what in record.undefined and record.undefined[what] is None for what in first.outputs)
        facts = first.ran_backward, tuple(record.undefined), is_undefined
        self._emit(Recorded(number, variation.kind, variation.description, variation.size, *facts))


def observed(subject: Subject, call: Call, byte: int) -> Observation:
    allocations = Allocations(byte, guard=True)

    def run(*args: Any, **kwargs: Any) -> Any:
        with allocations:
            return subject.target(*args, **kwargs)

    # A variant's sizes may not fit each other. What a kernel then reads past an input must not be left to chance.
    if is_variant := all(call is not example for example in subject.calls):
        call = Call(*with_band_after((tuple(call.args), dict(call.kwargs)), byte))
    with isolation.uncompiled():
        seen = subject.observe(run, call, around_backward=allocations)
    if is_variant and any(block.damage() for block in allocations.guarded):
        raise OverflowError("a kernel writes outside a tensor")
    return seen


def _ignores_layout(subject: Subject, call: Call, kept: Record) -> bool:
    """Return whether contiguous inputs give the same result. If a kernel ignores strides, its result is undefined."""

    def dense(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.is_contiguous() else tensor.detach().contiguous().requires_grad_(tensor.requires_grad)

    try:
        return not kept.difference(observed(subject, Call(*map_tensors(dense, (call.args, call.kwargs))), ZEROS))
    except Exception as error:  # the original may refuse contiguous inputs in any way
        log_error("The target, on contiguous inputs,", error)
        return False


def _undefined(first: Observation, second: Observation) -> dict[Label, torch.Tensor | None]:
    ours, theirs = (functools.reduce(operator.or_, _portable(seen)) for seen in (first, second))
    undefined: dict[Label, torch.Tensor | None] = {}
    for difference in compare.differences(ours, theirs, first.estimated_tolerance()):
        left, right = ours.get(difference.what), theirs.get(difference.what)
        is_partial = isinstance(left, torch.Tensor) and getattr(right, "shape", None) == left.shape and is_plain(left)
        mask: Any = left != right if is_partial else None
        undefined[difference.what] = None if mask is None or mask.all() else mask
    return undefined


def _portable(seen: Observation) -> tuple[dict[Label, Any], dict[Label, Any], dict[Label, Any]]:
    """Return the outputs, the tensors afterwards and the gradients, in a form that another process can load."""

    def loadable(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = packed_as_uint8(value.detach())
            return value.cpu().clone() if is_plain(value) else f"a {type(value).__name__} {list(value.shape)}"
        return value if type(value) in (bool, int, float, str, bytes, type(None)) else f"a {type(value).__name__}"

    # An unnamed tensor goes by its `id`, which is another in each process.
    labels = (Label(what.part, str(at)) if what.path.isdigit() else what for at, what in enumerate(seen.gradients))
    gradients = dict(zip(labels, seen.gradients.values(), strict=True))
    as_it_was = seen.untouched | seen.overwritten
    return (
        {what: loadable(value) for what, value in seen.outputs.items()},
        {what: "as it was" if what in as_it_was else loadable(value) for what, value in seen.afterwards.items()},
        {what: gradient.cpu().to_dense() for what, gradient in gradients.items()},
    )


def replay(subject: Subject, task: ReplayTask, emit: Emit) -> None:
    restore_first_values(subject, task.folder)
    variants = variants_of(subject)
    for trial in task.trials:
        emit(_replayed(task, trial, functools.partial(observed, subject, variants[trial - 1].make(), ZEROS)))


def replay_compiled(subject: Subject, task: ReplayTask, emit: Emit, scratch: str) -> None:
    """Replay the first example compiled, twice, before any uncompiled call has built whatever is lazy."""
    restore_first_values(subject, task.folder)
    example = subject.calls[0]
    with isolation.fresh_graph_caches(scratch), isolation.fresh_dynamo(), isolation.quiet():
        compiled = entry.compile_apart(subject.target, backend="aot_eager")
        results = [_replayed(task, 1, functools.partial(subject.observe, compiled, example)) for _ in range(2)]
        for result in results:
            emit(result)
        if any(result.difference for result in results):
            return
        compiled_calls = _ops_called_by(compiled, subject)
    exercise(subject, example, counter := OpCounter(), finish=lambda output: None)
    for op, count in counter.ops.items():
        emit(Launched(op, count, compiled_calls[op]))


def trace_recorded(
    subject: Subject, task: TraceRecordedTask, options: CompileOptions, emit: Emit, scratch: str
) -> None:
    restore_first_values(subject, task.folder)
    variants = variants_of(subject)
    calls = [variants[number - 1].make() for number in task.trials]
    trace(Subject(subject.target, subject.name, calls, subject.describer), options, emit, scratch=scratch)


def _ops_called_by(function: Callable[..., object], subject: Subject) -> Counter[str]:
    """Count the op calls with the profiler, since a dispatch mode cannot see inside a graph's higher-order ops."""
    with (
        subject.fresh(subject.calls[0]) as call,
        custom_ops.shown_to_the_profiler(),
        torch.autograd.profiler.profile() as profile,
    ):
        function(*call.args, **call.kwargs)
    calls = (event for event in profile.function_events if not event.cpu_parent or event.cpu_parent.name != event.name)
    return Counter(event.name for event in calls if "::" in event.name and custom_ops.is_foreign(event.name))


def _replayed(task: ReplayTask, trial: int, run: Callable[[], Observation]) -> Replayed:
    try:
        seen = run()
    except Exception as error:  # the edited copy may raise anything
        return Replayed(trial, f"it raises {summary(error)}")
    return Replayed(trial, Record.load(task.folder, trial).difference(seen))
