"""Traces a wrong result to the first custom op at which the compiled run departs from the uncompiled one."""

import contextlib
import itertools
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..._torch import custom_ops, dispatch, entry, errors, isolation
from ..._torch.dispatch import Arguments, Interceptor, Overload
from ...kernels import randomness
from ...kernels.call import labelled_outputs
from ...kernels.memory import holds_memory
from ...model.audit import Diverged, Divergence, FailsAlone, Merged, NoOpCalled, Redrawn
from ...model.code import Frame
from ...model.kernels import Label, Part
from ...model.log import log_error
from ...values.compare import first_difference
from ...values.copying import copied
from ...values.tensors import chunks, is_plain, packed_as_uint8
from ...values.tolerance import EXACT, Tolerance
from ...values.walk import leaves, tensors_in
from ..target.calls import Call
from ..target.describe import Describer
from ..target.subject import Subject, came_from_target

_MOST_CALLS = 2000
_MOST_CANDIDATES = 16
_MOST_DRAWS = 256
_MOST_ELEMENTS = 4096


@dataclass(frozen=True)
class _Record:
    op: str
    stack: tuple[Frame, ...]
    received: dict[Label, Any]
    produced: dict[Label, Any]
    returns: bool
    draws: bool
    sharing: frozenset[tuple[str, str]]
    """Holds the pairs of arguments that are in one storage."""


class _Log(Interceptor):
    def __init__(self, describer: Describer | None = None, *, keeps: bool = False) -> None:
        super().__init__()
        self._describer, self._keeps = describer, keeps
        self.kept: dict[tuple[Overload, bool], Arguments] = {}
        """With `keeps`, holds copies of each op's first arguments that need gradients, and that need none."""
        self.records: list[_Record] = []

    def on_custom_op(self, op: Overload, arguments: Arguments) -> Any:
        if len(self.records) >= _MOST_CALLS:
            return super().on_custom_op(op, arguments)
        written = dispatch.declared_writes(op)
        received, generators = _sampled(arguments), randomness.fingerprint()["torch"]
        if self._keeps and (kind := (op, _needs_gradients(arguments))) not in self.kept:
            self.kept[kind] = copied(dict(arguments))
        result = super().on_custom_op(op, arguments)
        draws = randomness.fingerprint()["torch"] != generators
        produced = {label: _sample(value) for label, value in labelled_outputs(result).items()}
        produced |= _sampled({name: arguments[name] for name in written})
        # An out-parameter arrives holding anything.
        received = {label: value for label, value in received.items() if label not in produced}
        stack = self._describer.stack_beneath(Subject.observe.__code__) if self._describer else ()
        self.records.append(
            _Record(op.name(), stack, received, produced, result is not None, draws, _sharing(arguments))
        )
        return result


class _LogWithAutocast(_Log):
    """Leaves autocast on inside each op, as it is in an uncompiled run that no dispatch mode watches."""

    has_met_autocast = False

    def on_custom_op(self, op: Overload, arguments: Arguments) -> Any:
        with contextlib.ExitStack() as stack:
            for device, dtype in dispatch.autocast_around(op).items():
                self.has_met_autocast = True
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            return super().on_custom_op(op, arguments)


def _needs_gradients(arguments: Arguments) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(dict(arguments)).values())


def _sharing(arguments: Arguments) -> frozenset[tuple[str, str]]:
    parts = (part for name, value in arguments.items() for part in leaves(value, name))
    storages = [(path, dispatch.storage_of(value)) for path, value in parts if holds_memory(value)]
    return frozenset((one[0], other[0]) for one, other in itertools.combinations(storages, 2) if one[1] == other[1])


def _sampled(arguments: Arguments) -> dict[Label, Any]:
    parts = (part for name, value in arguments.items() for part in leaves(value, name))
    return {Label(Part.ARGUMENT, path): _sample(value) for path, value in parts}


def _sample(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if not is_plain(value):
        return None
    step = max(value.numel() // _MOST_ELEMENTS, 1) | 1
    return torch.cat([part.reshape(-1)[::step].clone() for _, (part,) in chunks(packed_as_uint8(value.detach()))])


class Logs:
    """Logs the calls of custom ops in an uncompiled and a compiled run of the last of these calls.

    The target is compiled on the first. If a run raises, as it may under a dispatch mode, it tells nothing.
    """

    def __init__(self, subject: Subject, calls: Sequence[Call], backend: str, dynamic: bool | None) -> None:
        self._subject, self._calls, self._backend, self._dynamic = subject, calls, backend, dynamic

    def first_divergence(self, tolerance: Tolerance) -> Diverged | NoOpCalled | None:
        if not custom_ops.foreign_ops() or (plain := self._plain()) == []:
            return NoOpCalled()
        if plain is None or (compiled := self._compiled()) is None:
            return None
        found = _compare(plain, compiled, tolerance)
        if found and found.divergence is Divergence.AFTERWARDS and self._backend != "eager":
            return self._depending_on_autocast(plain, tolerance) or found
        return found

    def _depending_on_autocast(self, plain: list[_Record], tolerance: Tolerance) -> Diverged | None:
        records = self._plain(log := _LogWithAutocast(self._subject.describer))
        found = _compare(records, plain, tolerance) if records and log.has_met_autocast else None
        is_cause = found is not None and found.divergence is Divergence.PRODUCES
        return replace(found, divergence=Divergence.AUTOCAST) if found and is_cause else None

    def redrawn_in_checkpoint(self) -> Redrawn | None:
        """Return an op whose second, equal call repeats its random numbers only in the uncompiled run."""
        plain = _drawing(self._plain())
        repeated = [record for at, record in enumerate(plain) if _is_repeated(record, plain[:at])]
        compiled = _drawing(self._compiled()) if repeated else []
        redrawn = {record.op for at, record in enumerate(compiled) if _is_redrawn(record, compiled[:at])}
        redrawn -= {record.op for at, record in enumerate(plain) if _is_redrawn(record, plain[:at])}
        first = next((record for record in plain if record.op in redrawn), None)
        return Redrawn(self._backend, first.op, first.stack) if first else None

    def failing_alone(self, error: BaseException) -> Iterator[FailsAlone | NoOpCalled]:
        """Yield the ops that raise the target's error when one call of them is compiled."""
        log = _Log(self._subject.describer, keeps=True)
        if not custom_ops.foreign_ops() or self._plain(log) == []:
            yield NoOpCalled()
        tried = ((op, _error_alone(op, arguments)) for (op, _), arguments in log.kept.items())
        alike = {op: raised for op, raised in tried if raised and _origin(raised) == _origin(error)}
        for op in [op for op, raised in alike.items() if str(raised) == str(error)] or alike:
            stack = next((record.stack for record in log.records if record.op == op.name()), ())
            yield FailsAlone(op.name(), stack, dispatch.declares_aliases(op), dispatch.declared_writes(op))

    def merged_calls(self) -> Merged | None:
        plain = self._plain() or []
        redrawn = [
            record for at, record in enumerate(plain) if _is_redrawn(record, plain[max(at - _MOST_CANDIDATES, 0) : at])
        ]
        compiled = self._compiled() if redrawn else None
        for record in redrawn if compiled is not None else ():
            expected, actual = _count(record.op, plain), _count(record.op, compiled or ())
            if 0 < actual < expected:
                return Merged(self._backend, record.op, record.stack, expected, actual)
        return None

    def _plain(self, given: _Log | None = None) -> list[_Record] | None:
        log = given or _Log(self._subject.describer)

        def logged(*args: Any, **kwargs: Any) -> Any:
            with log:
                return self._subject.target(*args, **kwargs)

        with torch.compiler.set_stance("force_eager"):
            return self._run(logged, self._calls[-1], log)

    def _compiled(self) -> list[_Record] | None:
        log = _Log()
        with isolation.fresh_dynamo(), isolation.quiet():
            backend = entry.running_under(self._backend, log)
            compiled = entry.compile_apart(self._subject.target, backend=backend, dynamic=self._dynamic)
            return [self._run(compiled, call, log) for call in self._calls][-1]

    def _run(self, function: Callable[..., Any], call: Call, log: _Log) -> list[_Record] | None:
        log.records = []
        try:
            self._subject.observe(function, call, around_backward=log)
        except Exception as error:
            if not came_from_target(error):
                raise
            log_error("The target, with its ops logged,", error)
            return None
        return log.records


def _error_alone(op: Overload, arguments: Arguments) -> BaseException | None:
    """Return the error of a graph with only this call under `aot_eager`."""
    args, kwargs = dispatch.split(op, arguments)
    try:
        with isolation.fresh_dynamo(), isolation.quiet():
            entry.compile_apart(op, backend="aot_eager")(*args, **kwargs)
    except Exception as raised:  # the compiler and the kernel may raise anything
        return errors.root_cause(raised)
    return None


def _origin(error: BaseException) -> object:
    """Return the error's class and the line that raised it."""
    return type(error), [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)][-1:]


def _is_redrawn(record: _Record, earlier: Sequence[_Record]) -> bool:
    """Return whether an earlier call of the op had the same arguments and another result."""
    same_op = (other for other in earlier if other.op == record.op)
    twins = (other for other in same_op if not first_difference(other.received, record.received, EXACT))
    return any(first_difference(twin.produced, record.produced, Tolerance(share=0.0).loosened()) for twin in twins)


def _is_repeated(record: _Record, earlier: Sequence[_Record]) -> bool:
    return any(
        other.op == record.op and not first_difference(other.produced, record.produced, EXACT) for other in earlier
    )


def _drawing(records: Sequence[_Record] | None) -> list[_Record]:
    return [record for record in records or () if record.draws][:_MOST_DRAWS]


def _count(op: str, records: Sequence[_Record]) -> int:
    return sum(record.op == op for record in records)


def _compare(plain: list[_Record], compiled: list[_Record], tolerance: Tolerance) -> Diverged | None:
    counts, compiled_counts = Counter(record.op for record in plain), Counter(record.op for record in compiled)
    unused, agreed = None, None
    for at, record in enumerate(plain):
        # The compiler may reorder calls, so the nearest are tried first.
        nearest = sorted((abs(place - at), place) for place, other in enumerate(compiled) if other.op == record.op)
        candidates = [compiled[place] for _, place in nearest[:_MOST_CANDIDATES]]
        twins = (other for other in candidates if not first_difference(record.received, other.received, tolerance))
        twin = next(twins, None)
        if twin is None and compiled_counts[record.op] < counts[record.op]:
            dropped = Diverged(record.op, record.stack, Divergence.DROPPED)
            if not record.returns:
                return dropped
            unused = unused or dropped  # harmless, if nothing wanted its result
        elif twin is None:
            found = first_difference(record.received, candidates[0].received, tolerance)
            return Diverged(record.op, record.stack, Divergence.RECEIVES, str(found.what) if found else "", agreed)
        elif found := first_difference(record.produced, twin.produced, tolerance):
            for pair in sorted(twin.sharing - record.sharing):
                return Diverged(record.op, record.stack, Divergence.SHARES_MEMORY, "` and `".join(pair), agreed)
            return Diverged(record.op, record.stack, Divergence.PRODUCES, str(found.what), agreed)
        else:
            agreed = record.op
    return unused or (Diverged(plain[-1].op, plain[-1].stack, Divergence.AFTERWARDS) if plain else None)
