"""Tracing a wrong result to the first custom op at which the compiled run departs from the uncompiled one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._torch import dispatch, entry, isolation
from .._torch.dispatch import Arguments, Interceptor, Overload
from ..model.audit import Diverged, Parting
from ..model.code import Frame
from .audit.specimen import labelled_outputs
from .calls import Call
from .compare import Precision, first_difference
from .describe import Describer
from .subject import Subject
from .tensors import is_plain, leaves, pieces, readable

_MOST_CALLS = 2000
_MOST_CANDIDATES = 16
_MOST_ELEMENTS = 4096


@dataclass(frozen=True)
class _Record:
    op: str
    stack: tuple[Frame, ...]
    received: dict[str, Any]
    produced: dict[str, Any]
    returns: bool


class _Log(Interceptor):
    def __init__(self, describer: Describer | None = None) -> None:
        super().__init__()
        self._describer = describer
        self.records: list[_Record] = []

    def on_custom_op(self, op: Overload, arguments: Arguments) -> Any:
        if len(self.records) >= _MOST_CALLS:
            return super().on_custom_op(op, arguments)
        written = dispatch.declared_writes(op)
        received = _sampled(arguments)
        result = super().on_custom_op(op, arguments)
        produced = {label: _sample(one) for label, one in labelled_outputs(result).items()}
        produced |= _sampled({name: arguments[name] for name in written})
        # An out-parameter arrives holding anything.
        received = {label: one for label, one in received.items() if label not in produced}
        stack = self._describer.stack_beneath(Subject.observe.__code__) if self._describer else ()
        self.records.append(_Record(op.name(), stack, received, produced, result is not None))
        return result


def _sampled(arguments: Arguments) -> dict[str, Any]:
    return {f"`{label}`": _sample(one) for name, value in arguments.items() for label, one in leaves(value, name)}


def _sample(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if not is_plain(value):
        return None
    step = max(value.numel() // _MOST_ELEMENTS, 1) | 1
    return torch.cat([part.reshape(-1)[::step].clone() for _, (part,) in pieces(readable(value.detach()))])


def first_divergence(
    subject: Subject,
    calls: Sequence[Call],
    backend: str,
    dynamic: bool | None,
    precision: Precision,
) -> Diverged | None:
    """The target is compiled on the first of the calls, and the last is compared."""
    compiled_log, plain_log = _Log(), _Log(subject.describer)

    def logged(*args: Any, **kwargs: Any) -> Any:
        with plain_log:
            return subject.target(*args, **kwargs)

    with isolation.fresh_dynamo(), isolation.quiet():
        compiled = entry.compile_apart(
            subject.target, backend=entry.running_under(backend, compiled_log), dynamic=dynamic
        )
        for call in calls:
            compiled_log.records.clear()
            subject.observe(compiled, call, around_backward=compiled_log)
    with torch.compiler.set_stance("force_eager"):
        subject.observe(logged, calls[-1], around_backward=plain_log)
    return _compare(plain_log.records, compiled_log.records, precision)


def _compare(plain: list[_Record], compiled: list[_Record], precision: Precision) -> Diverged | None:
    counts, compiled_counts = Counter(one.op for one in plain), Counter(one.op for one in compiled)
    unused, agreed = None, None
    for at, record in enumerate(plain):
        # The compiler may reorder calls, so the nearest are tried first.
        nearest = sorted((abs(place - at), place) for place, one in enumerate(compiled) if one.op == record.op)
        candidates = [compiled[place] for _, place in nearest[:_MOST_CANDIDATES]]
        twin = next((one for one in candidates if not first_difference(record.received, one.received, precision)), None)
        if twin is None and compiled_counts[record.op] < counts[record.op]:
            dropped = Diverged(record.op, record.stack, Parting.DROPPED)
            if not record.returns:
                return dropped
            unused = unused or dropped  # harmless, if nothing wanted its result
        elif twin is None:
            found = first_difference(record.received, candidates[0].received, precision)
            return Diverged(record.op, record.stack, Parting.RECEIVES, found.what if found else "", agreed)
        elif found := first_difference(record.produced, twin.produced, precision):
            return Diverged(record.op, record.stack, Parting.PRODUCES, found.what, agreed)
        else:
            agreed = record.op
    return unused or (Diverged(plain[-1].op, plain[-1].stack, Parting.AFTERWARDS) if plain else None)
