"""Checks one call of a kernel by replaying it twice, on memory that is filled with different bytes."""

import enum
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from ..._torch import dispatch
from ..._torch.triton_launches import Launch, launches_seen
from ...kernels import memory
from ...kernels.call import CustomOpCall, KernelCall, Run
from ...kernels.memory import ONES, ZEROS
from ...kernels.passes import ForwardCall
from ...kernels.sizes import SizeChange, SizeEqualities
from ...model.audit import (
    Aliased,
    CachedByAddress,
    ChecksSizes,
    ComputesNothing,
    Examined,
    LayoutMattered,
    Overran,
    ReadOutside,
    Unwritten,
)
from ...model.code import Frame
from ...model.events import Event, Unchecked, last
from ...model.kernels import Alias, Label, Part, Sharing, Varied
from ...model.log import log_error
from ...values.compare import Difference, first_difference
from ...values.tensors import chunks, is_plain, unravel
from ...values.walk import tensors_in
from ..target.exercise import summary
from ..target.subject import Subject
from . import addresses, offsets, schema
from .watcher import ExampleCall, OpHistory

_SEEDS = re.compile("seed|philox|rng|generator", re.IGNORECASE)
_GPU_RUNTIMES = ("libamdhip64", "libcuda.so")
_LEAST_SHARE_OF_INTEGERS = 0.05
"""A smaller share of integers may differ between layouts just because a tie or a rounding fell the other way."""


class _Cause(enum.Enum):
    """Says why the two runs differ."""

    NONE = enum.auto()
    CHANCE = enum.auto()
    NEW_MEMORY = enum.auto()
    SURROUNDINGS = enum.auto()


class CallChecks:
    def __init__(self, call: KernelCall, history: OpHistory, describe: schema.Describe, subject: Subject) -> None:
        self._call, self._history, self._describe, self._subject = call, history, describe, subject
        self._is_example = call.variation.kind is Varied.NOTHING

    def events(self, place: int, is_reshaped: bool) -> Iterator[Event]:
        """Yield the events for this call. `place` counts the op's earlier calls in this run."""
        call, history = self._call, self._history
        example_call = history.example_calls.get(place)
        size_change = SizeChange.NONE
        if is_reshaped:
            size_change = example_call.equalities.size_change(call.arguments) if example_call else SizeChange.BETWEEN
        try:
            self._first = call.run(ZEROS)
        except Exception as error:  # a kernel may refuse in any way
            yield from self._refusal(error, size_change)
            return
        self._second = call.attempt(ONES) or self._first
        if self._second is self._first and self._is_example:
            yield Unchecked(f"what `{call.name}` leaves unwritten", "it raises when new memory is filled with NaN")
        self._cause = self._find_cause()
        self._overran = bool(self._first.overruns or self._second.overruns)
        if self._computes_nothing():
            history.skipped = "it computes nothing here: a GPU's runtime is loaded, and there is no GPU"
            yield ComputesNothing(call.name)
            return
        if not (history.was_examined or self._overran) and self._cause in (_Cause.NONE, _Cause.CHANCE):
            yield from self._cache_by_address()
        self._update_history(place)
        if size_change or call.variation.kind is Varied.DTYPE:
            yield from self._only_the_fake(size_change, example_call)
        else:
            yield Examined(call.name, call.variation)
            yield from self._in_full()

    def _refusal(self, error: Exception, size_change: SizeChange) -> Iterator[Event]:
        call = self._call
        log_error(call.name, error)
        if dispatch.is_refused_alias(error):
            yield Aliased(self._describe(call), Alias(Label(Part.OUTPUT), Sharing.INPUT))
        elif self._is_example:
            yield Unchecked(f"`{call.name}`", f"on copies of its arguments it raises {summary(error)}")
        elif size_change:
            yield ChecksSizes(call.name)

    def _cache_by_address(self) -> Iterator[Event]:
        history, (now, later) = self._history, addresses.arguments_to_try(self._call)
        found = list(addresses.caches(self._call, now, self._describe, self._subject))
        history.cache = last(found, CachedByAddress)
        history.is_unsteady |= bool(history.cache)  # a copy may get the address that other values have had
        history.may_be_cached = [] if history.cache else later
        yield from found

    def _update_history(self, place: int) -> None:
        call, history = self._call, self._history
        history.was_examined = True
        history.uses_gpu |= any(tensor.is_cuda for tensor in tensors_in([call.tensors, self._first.result]).values())
        history.overruns |= self._overran
        history.is_unsteady |= self._cause is _Cause.CHANCE
        if self._is_example:
            history.example_calls.setdefault(place, ExampleCall(SizeEqualities(call.arguments), self._output_shapes()))
            for label, tensor in call.tensors.items():
                history.note_layout(label, tensor)

    def _output_shapes(self) -> list[torch.Size]:
        return [tensor.shape for tensor in tensors_in(self._first.result).values() if is_plain(tensor)]

    def _is_usual_layout(self, label: Label) -> bool:
        return self._history.is_usual_layout(label, self._call.tensors[label])

    def _only_the_fake(self, size_change: SizeChange, example_call: ExampleCall | None) -> Iterator[Event]:
        """Check the fake after a clean run. The kernel may never have been meant for these sizes or this dtype."""
        is_doubtful = size_change is SizeChange.BETWEEN
        if is_doubtful and (example_call is None or example_call.output_shapes == self._output_shapes()):
            return  # the kernel has not looked at the size that changed
        floats = {tensor.dtype for tensor in self._call.tensors.values() if tensor.is_floating_point()}
        if self._call.variation.kind is Varied.DTYPE and len(floats) > 1:
            return  # whoever changes the dtype of the inputs changes that of the weights too
        if isinstance(self._call, CustomOpCall) and not self._overran and self._cause is _Cause.NONE:
            yield from schema.fake_mismatches(self._call, self._describe, self._first, doubtful=is_doubtful)

    def _in_full(self) -> Iterator[Event]:
        call, first, second = self._call, self._first, self._second
        is_reshaped = call.variation.kind is Varied.SHAPE
        if is_reshaped and len(call.tensors) > 1 and self._cause is _Cause.SURROUNDINGS:
            yield self._read_outside(may_not_fit=True)
            return
        runs = [first] if second is first else [first, second]
        if isinstance(call, CustomOpCall):
            yield from schema.undeclared_writes(call, self._describe, *runs)
            yield from schema.undeclared_aliases(call, self._describe, *runs)
            yield from schema.fake_mismatches(call, self._describe, first)
        elif isinstance(call, ForwardCall):
            yield from schema.unmarked_writes(call, self._describe, first)
        if misread := self._ignored_strides():
            yield misread
            return  # any stray read or write follows from it
        for label, spelling, damage in max(second.overruns, first.overruns, key=len):
            yield Overran(
                self._describe(call), label, spelling, damage.before, damage.after, self._stray(is_store=True)
            )
        yield from self._unwritten()
        if self._is_example:
            yield from self._gaps()

    def _stray(self, *, is_store: bool) -> Frame | None:
        launches: list[Launch] = []
        with launches_seen(launches.append):
            self._call.attempt(ZEROS)
        return offsets.stray_access(launches, self._subject.describer, is_store=is_store)

    def _read_outside(self, *, may_not_fit: bool = False) -> ReadOutside:
        found = self._differ(self._first, self._second)
        assert found
        return ReadOutside(
            self._describe(self._call), found.what, found.detail, self._stray(is_store=False), may_not_fit
        )

    def _gaps(self) -> Iterator[Unchecked]:
        name = self._call.name
        if self._first.unseen:
            reason = "it allocates them without torch's dispatcher, as NumPy and `empty_cpu` do"
            yield Unchecked(f"unwritten or overrun outputs of `{name}`", reason)
        if self._cause is _Cause.CHANCE:
            yield Unchecked(f"the values of `{name}`", "two calls with the same arguments and seed disagree")

    def _find_cause(self) -> _Cause:
        first, second = self._first, self._second
        if not self._differ(first, second):
            return _Cause.NONE
        # In this order, so that state which alternates is not taken for either byte's doing.
        if self._history.is_unsteady or not (self._repeats(second, ONES) and self._repeats(first, ZEROS)):
            return _Cause.CHANCE
        return _Cause.NEW_MEMORY if self._repeats(first, ZEROS, around=ONES) else _Cause.SURROUNDINGS

    def _differ(self, first: Run, second: Run) -> Difference | None:
        return first_difference(first.values, second.values, self._call.tolerance)

    def _repeats(self, run: Run, fresh: int, around: int | None = None) -> bool:
        again = self._call.attempt(fresh, around)
        return again is not None and not self._differ(run, again)

    def _ignored_strides(self) -> LayoutMattered | None:
        call = self._call
        strided = call.strided
        if not strided or (plain := call.contiguous().attempt(ZEROS)) is None:
            return None  # an op that refuses contiguous tensors does look at strides
        if not (detail := self._symptom(plain, self._first)):
            return None
        for label in sorted(strided, key=self._is_usual_layout) if len(strided) > 1 else ():
            alone = call.contiguous(but=[label]).attempt(ZEROS)
            if alone and (its_own := self._symptom(plain, alone)):
                strided, detail = [label], its_own
                break
        label = strided[0]
        strides = tuple(call.tensors[label].stride())
        offset = call.tensors[label].storage_offset() if call.variation.kind is Varied.OFFSET else 0
        is_usual = not offset and self._is_usual_layout(label)
        return LayoutMattered(self._describe(call), label, strides, detail, is_usual, offset)

    def _symptom(self, plain: Run, strided: Run) -> str | None:
        if strided.overruns and not plain.overruns:
            return f"it writes to memory that is no part of {strided.overruns[0][0]}"
        if self._is_random():  # each number may go by an element's place in memory
            is_astray = self._cause is _Cause.SURROUNDINGS and strided is self._first
            return "its result depends on memory that is no part of its arguments" if is_astray else None
        loose = self._call.tolerance.loosened()
        # Without a schema, a write may only be the reuse of a tensor that happened to need no copy.
        is_op = isinstance(self._call, CustomOpCall)
        for label, expected in plain.values.items():
            if label in plain.arguments and not is_op and not (label in plain.written and label in strided.written):
                continue
            found = first_difference({label: expected}, {label: strided.values.get(label, expected)}, loose)
            is_discrete = isinstance(expected, torch.Tensor) and not expected.is_floating_point()
            if found and not (is_discrete and found.elements < _LEAST_SHARE_OF_INTEGERS * expected.numel()):
                is_steady = not self._history.is_unsteady and self._repeats(self._first, ZEROS)
                return f"in {label}, {found.detail}" if is_steady else None
        return None

    def _is_random(self) -> bool:
        call = self._call
        is_seeded = call.has_tag("nondeterministic_seeded") or any(map(_SEEDS.search, call.arguments))
        return is_seeded or self._first.drew_random_numbers

    def _unwritten(self) -> Iterator[Event]:
        call, untouched = self._call, self._untouched()
        for label, (count, index) in untouched.items():
            total = self._first.values[label].numel()
            place = f", the first at {list(index)}" if count < total else ""
            detail = f"{count:,} of {total:,} elements still hold that byte{place}"
            is_padding = (count < total or call.variation.kind is Varied.VALUES) and self._may_be_padded(label)
            yield Unwritten(self._describe(call), label, detail, label in call.blank, may_be_padding=is_padding)
        if untouched or self._cause in (_Cause.NONE, _Cause.CHANCE):
            return
        if self._cause is _Cause.SURROUNDINGS:
            yield self._read_outside()
        elif found := self._differ(self._first, self._second):
            yield Unwritten(self._describe(call), found.what, found.detail, found.what in call.blank, is_computed=True)

    def _untouched(self) -> dict[Label, tuple[int, tuple[int, ...]]]:
        """Return for each output how many elements kept the fill byte in both runs, and the index of the first."""
        found: dict[Label, tuple[int, tuple[int, ...]]] = {}
        for label in self._new_tensors() if self._second is not self._first else ():
            left, right = self._first.values[label], self._second.values.get(label)
            if not isinstance(right, torch.Tensor) or (left.shape, left.dtype) != (right.shape, right.dtype):
                continue
            for origin, (zeros, ones) in chunks(left, right):
                kept = memory.holding(zeros, ZEROS) & memory.holding(ones, ONES)
                if count := int(kept.sum()):
                    place = zip(origin, unravel(kept.byte().argmax(), kept), strict=True)
                    earlier, first = found.get(label, (0, tuple(map(sum, place))))
                    found[label] = earlier + count, first
        # Random integers hit both fillings by chance, and a stray read finds them around an argument.
        is_chance = self._cause is _Cause.CHANCE
        return {
            label: place
            for label, place in found.items()
            if self._cause is _Cause.NEW_MEMORY or (is_chance and self._first.values[label].is_floating_point())
        }

    def _new_tensors(self) -> list[Label]:
        values, labels = self._first.values, (*self._first.outputs, *self._call.blank)
        tensors = (label for label in labels if isinstance(values[label], torch.Tensor))
        return [label for label in tensors if is_plain(values[label]) and values[label].numel()]

    def _may_be_padded(self, label: Label) -> bool:
        """Return whether it may be padded: a count may say how much is used, or it has a size that no input has."""
        values = (self._call.tensors | self._first.values).items()
        others = [value for name, value in values if name != label and isinstance(value, torch.Tensor)]
        sizes = {size for tensor in self._call.tensors.values() for size in (*tensor.shape, tensor.numel())}
        has_count = any(memory.may_be_index(tensor) or tensor.dtype is torch.bool for tensor in others)
        return has_count or not sizes.issuperset(self._first.values[label].shape)

    def _computes_nothing(self) -> bool:
        """Return whether the op writes nothing, as happens under a stub of a GPU's runtime."""
        if torch.cuda.is_available():
            return False
        changed = set(self._first.written) - set(self._call.blank)
        fresh = [self._second.values[label] for label in self._new_tensors()]
        is_blank = all(memory.holds_only(tensor, ZEROS) or memory.holds_only(tensor, ONES) for tensor in fresh)
        return bool(fresh or self._call.declared) and is_blank and not changed and _has_gpu_runtime()


def _has_gpu_runtime() -> bool:
    maps = Path("/proc/self/maps")
    loaded = maps.read_text(errors="replace") if maps.exists() else ""
    return any(name in loaded for name in _GPU_RUNTIMES)
