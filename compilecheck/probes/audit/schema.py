"""Compares what an op declares with what it does: its writes, its aliases and its fake."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._torch import dispatch
from ..._torch.dispatch import FakeOutput
from ...kernels.call import CustomOpCall, KernelCall, Run, labelled_outputs
from ...kernels.layouts import LARGEST_VARIED
from ...kernels.memory import ZEROS, Allocations
from ...kernels.passes import ForwardCall
from ...kernels.variations import MOST_FLAGS, flags_of, with_flipped_flags, with_larger_values
from ...model.audit import Aliased, FakeDiffered, FakeRaised, Mutated, OpCall
from ...model.events import Event, Unchecked
from ...model.kernels import Label, Part, Variation, Varied
from ...model.request import format_size
from ...values.compare import first_difference
from ...values.spelling import spell_tensor
from ...values.tensors import is_plain
from ...values.tolerance import EXACT
from ..target.exercise import summary

Describe = Callable[[KernelCall], OpCall]


def undeclared_writes(call: KernelCall, describe: Describe, *runs: Run) -> Iterator[Mutated]:
    declared = {dispatch.storage_of(call.tensors[label]) for label in call.declared}
    for label in call.contract(*runs).written:
        if dispatch.storage_of(before := call.tensors[label]) not in declared:
            after = next(run.arguments[label] for run in runs if label in run.written)
            change = first_difference({label: before}, {label: after}, EXACT)
            yield Mutated(describe(call), label, change.detail if change else "its bits differ")


def unmarked_writes(call: ForwardCall, describe: Describe, run: Run) -> Iterator[Mutated]:
    """Yield each argument that needs a gradient, and that a forward writes without `mark_dirty`."""
    written = [label for label in run.written if label.parameter in call.wants]
    for label in sorted(set(written) - call.marked_dirty(Allocations(ZEROS, guard=True))) if written else ():
        change = first_difference({label: call.tensors[label]}, {label: run.arguments[label]}, EXACT)
        yield Mutated(describe(call), label, change.detail if change else "its bits differ")


def undeclared_aliases(call: KernelCall, describe: Describe, *runs: Run) -> Iterator[Aliased]:
    return (Aliased(describe(call), alias) for alias in call.contract(*runs).aliases)


def fake_mismatches(call: KernelCall, describe: Describe, run: Run, *, doubtful: bool = False) -> Iterator[Event]:
    try:
        fakes = labelled_outputs(dispatch.run_fake(call.kernel, call.arguments))
    except Exception as error:  # the user's fake may raise anything
        is_deliberate = doubtful or dispatch.is_failed_check(error)
        yield FakeRaised(describe(call), summary(error), is_deliberate)
        if is_deliberate and not doubtful:
            yield Unchecked(f"the fake of `{call.name}` on some calls", "a `torch._check` in it refuses them")
        return
    if fakes.keys() != run.outputs.keys():
        yield FakeDiffered(describe(call), Label(Part.OUTPUT), "length", str(len(run.outputs)), str(len(fakes)))
        return
    for label, real in run.outputs.items():
        if mismatch := _mismatch(real, fakes[label]):
            yield FakeDiffered(describe(call), label, *mismatch, _layout(real), doubtful)


def with_other_arguments(call: KernelCall, describe: Describe) -> Iterator[Event]:
    """Vary the op's own arguments, to find writes and aliases that the target's calls happen not to show."""
    if not isinstance(call, CustomOpCall):
        return
    yield from _fake_on_symbolic_sizes(call, describe)
    for other in with_flipped_flags(call):
        if (run := other.attempt(ZEROS)) and not run.overruns:
            yield from undeclared_writes(other, describe, run)
            yield from undeclared_aliases(other, describe, run)
            yield from fake_mismatches(other, describe, run)
    if sum(tensor.nbytes for tensor in call.tensors.values()) > 4 * LARGEST_VARIED:
        reason = f"its arguments exceed {format_size(4 * LARGEST_VARIED)}B"
        yield Unchecked(f"what `{call.name}` writes for other values", reason)
    elif run := (other := with_larger_values(call)).attempt(ZEROS):
        yield from undeclared_writes(other, describe, run)
    if len(flags_of(call)) > MOST_FLAGS:
        yield Unchecked(f"further flags of `{call.name}`", f"only {MOST_FLAGS} are flipped")


def _fake_on_symbolic_sizes(call: KernelCall, describe: Describe) -> Iterator[Event]:
    """Yield an event if the fake works on plain sizes and raises on symbolic ones, which a second shape brings."""
    errors = []
    for is_symbolic in (False, True):
        try:
            dispatch.run_fake(call.kernel, call.arguments, is_symbolic=is_symbolic)
        except Exception as error:  # the user's fake may raise anything
            errors.append((is_symbolic, error))
    if errors and errors[0][0]:
        symbolic = call.varied(call.arguments, Variation(Varied.SHAPE, "symbolic sizes", from_caller=False))
        yield FakeRaised(describe(symbolic), summary(errors[0][1]), is_deliberate=False)


def _mismatch(real: Any, fake: Any) -> tuple[str, str, str] | None:
    if isinstance(real, torch.Tensor) != isinstance(fake, FakeOutput):
        return ("type", repr(real), "a tensor") if isinstance(fake, FakeOutput) else ("type", "a tensor", repr(fake))
    if not isinstance(real, torch.Tensor):
        is_fixed = type(fake) in (bool, int, float)  # any other is a symbol, which stands for every value
        return ("value", repr(real), repr(fake)) if is_fixed and real != fake else None
    if not is_plain(real):
        return None
    if len(fake.shape) != real.dim() or any(size not in (None, real.shape[at]) for at, size in enumerate(fake.shape)):
        return "shape", _listed(real.shape), _listed(fake.shape)
    if real.dtype != fake.dtype:
        return "dtype", str(real.dtype), str(fake.dtype)
    if real.device.type != fake.device.type:
        return "device", real.device.type, fake.device.type
    steps = zip(real.shape, real.stride(), fake.strides, strict=True)
    if real.numel() and any(size > 1 and faked not in (None, stride) for size, stride, faked in steps):
        return "strides", str(real.stride()), str(fake.strides).replace("None", "?")
    return None


def _listed(sizes: Any) -> str:
    return str(list(sizes)).replace("None", "?")


def _layout(real: Any) -> str:
    if not (isinstance(real, torch.Tensor) and is_plain(real)):
        return ""
    order = "contiguous" if real.is_contiguous() else f"with strides {real.stride()}"
    return f"{spell_tensor(real.dtype, real.shape, real.device)}, {order}"
