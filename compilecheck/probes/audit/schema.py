"""What an op declares against what it does: its writes, its aliases and its fake."""

from collections.abc import Iterator
from typing import Any

import torch

from ..._torch import dispatch
from ..._torch.dispatch import Promise
from ...model.audit import Aliased, FakeDiffered, FakeRaised, Mutated, Sharing
from ...model.events import Event, Unchecked
from ...values.compare import first_difference
from ...values.tensors import is_plain
from ...values.tolerance import EXACT
from ..calls import spell_tensor
from .exercise import summary
from .specimen import Run, Specimen, labelled_outputs


def undeclared_writes(specimen: Specimen, run: Run) -> Iterator[Mutated]:
    declared = {dispatch.storage_of(specimen.tensors[label]) for label in specimen.declared}
    for label in run.written:
        before, after = specimen.tensors[label], run.arguments[label]
        if dispatch.storage_of(before) not in declared:
            change = first_difference({label: before}, {label: after}, EXACT)
            yield Mutated(specimen.call, label, change.detail if change else "its bits differ")


def undeclared_aliases(specimen: Specimen, run: Run) -> Iterator[Aliased]:
    for output, sharing, other in run.aliases:
        yield Aliased(specimen.call, output, sharing, other)


def reused_outputs(specimen: Specimen, first: Run, second: Run) -> Iterator[Aliased]:
    for label, earlier in first.outputs.items():
        pair = [one for one in (earlier, second.outputs.get(label)) if isinstance(one, torch.Tensor) and is_plain(one)]
        if len(pair) == 2 and earlier.numel() and pair[0].data_ptr() == pair[1].data_ptr():
            yield Aliased(specimen.call, label, Sharing.EARLIER_CALL)


def broken_promises(specimen: Specimen, run: Run, *, doubtful: bool = False) -> Iterator[Event]:
    try:
        promises = labelled_outputs(dispatch.promised(specimen.op, specimen.arguments))
    except Exception as error:
        is_deliberate = doubtful or dispatch.is_failed_check(error)
        yield FakeRaised(specimen.call, summary(error), is_deliberate)
        if is_deliberate and not doubtful:
            yield Unchecked(f"the fake of `{specimen.name}` on some calls", "a `torch._check` in it refuses them")
        return
    if promises.keys() != run.outputs.keys():
        yield FakeDiffered(specimen.call, "the result", "length", str(len(run.outputs)), str(len(promises)))
        return
    for label, real in run.outputs.items():
        if mismatch := _mismatch(real, promises[label]):
            yield FakeDiffered(specimen.call, label, *mismatch, _layout(real), doubtful)


def _mismatch(real: Any, fake: Any) -> tuple[str, str, str] | None:
    if isinstance(real, torch.Tensor) != isinstance(fake, Promise):
        return ("type", repr(real), "a tensor") if isinstance(fake, Promise) else ("type", "a tensor", repr(fake))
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
    if real.numel() and any(size > 1 and promised not in (None, stride) for size, stride, promised in steps):
        return "strides", str(real.stride()), str(fake.strides).replace("None", "?")
    return None


def _listed(sizes: Any) -> str:
    return str(list(sizes)).replace("None", "?")


def _layout(real: Any) -> str:
    if not (isinstance(real, torch.Tensor) and is_plain(real)):
        return ""
    order = "contiguous" if real.is_contiguous() else f"with strides {real.stride()}"
    return f"{spell_tensor(real.dtype, real.shape, real.device)}, {order}"
