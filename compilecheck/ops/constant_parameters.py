"""Turns the argument for a `Constant` parameter into a token, and guards it when Dynamo traces the call."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from .._torch.wrapping.guards import Locals
from .._torch.wrapping.trace import Trace
from .._torch.wrapping.traced_values import Outside, run_while_tracing
from ..model.log import log_error
from . import constants
from .keeping import keep
from .keys.kinds import MISSING
from .keys.snapshots import Snapshot
from .keys.state import State
from .keys.trees import Tree, as_tree, from_trace, from_tree, leaves_of
from .keys.uses import WHOLE, Uses
from .shared_values import SharedValues, changed_by_the_op


class TracedUses(NamedTuple):
    """Says how the functions that run while a graph is traced use a constant. The graph holds what they made of it."""

    by_name: Uses
    as_a_whole: bool
    """A backward gets the constant too. It cannot compute with the constant's tensors, since it runs on fake ones."""

    @property
    def all(self) -> Uses:
        return WHOLE if self.as_a_whole else self.by_name


class ConstantParameter:
    def __init__(
        self, op: str, name: str, default: object, at_run_time: Uses, while_tracing: Callable[[], TracedUses]
    ) -> None:
        self.name, self.default, self.subject = name, default, constants.subject_of(op, name)
        self.has_default = default is not MISSING
        self.at_run_time = at_run_time
        """Says how the builder and the launch use the constant."""
        self.while_tracing = while_tracing

    def token_for(self, value: object) -> str:
        if torch.compiler.is_dynamo_compiling():
            return _traced_token((self, as_tree(value)))
        return constants.token_for(value, self.subject)


def _token_while_tracing(trace: Trace, wrapped: Outside, traced: Tree) -> str:
    parameter: ConstantParameter = wrapped.value
    subject, uses = parameter.subject, parameter.while_tracing()
    tree = from_trace(traced, subject)
    outside = [leaf for leaf in leaves_of(tree) if isinstance(leaf, Outside)]
    value = from_tree(tree, lambda leaf: leaf.value if isinstance(leaf, Outside) else leaf)
    record = constants.record_for(value, subject)
    if outside:
        _refuse_unseen_effects(trace, record, value, (*parameter.at_run_time, *uses.all), subject)
    for leaf in outside:
        _guard_snapshot(trace, leaf, subject)
    if outside or record.content is not None:
        _guard_record(trace, record, uses, subject)
    if any(found.get() is leaf for found in record.snapshot.objects for leaf in leaves_of(tree)):
        trace.guard(_keeping(value), f"{subject} is kept")
    token, counts = constants.token_in_graph(record, trace), trace.for_this_attempt("calls")
    number = counts[subject, token] = counts.get((subject, token), 0) + bool(record.snapshot.objects)
    return f"{token}{constants.CALL_NUMBER}{number}" if number > 1 else token


def _guard_snapshot(trace: Trace, leaf: Outside, subject: str) -> None:
    expected, read = Snapshot(leaf.value, subject).key, leaf.read

    def holds(variables: Locals) -> bool:
        try:
            return Snapshot(read(variables), subject).key == expected
        except Exception as error:  # the frame's variables may be anything, since Dynamo's own guards come later
            log_error(f"A guard for {subject}", error)
            return False

    trace.guard(holds, f"{leaf.source} is the same value for {subject}")


def _guard_record(trace: Trace, record: constants.Record, uses: TracedUses, subject: str) -> None:
    seen = trace.for_this_attempt("constants")
    if (record.token, uses) in seen:
        return
    seen[record.token, uses] = None

    def key() -> Hashable:
        by_name = uses.by_name and record.key_for(record.value(), uses.by_name, subject)
        return by_name, uses.as_a_whole and record.key_for(record.value(), WHOLE, subject, opens_tensors=False)

    expected = key()

    def holds(variables: Locals) -> bool:
        try:
            return record.is_current() and key() == expected
        except (TypeError, ReferenceError):
            return False

    trace.guard(holds, f"{subject} holds what it held when the graph was traced")


def _keeping(value: object) -> Callable[[Locals], bool]:
    """Return a guard that always holds, and keeps an object alive that only the trace had."""
    return lambda variables: value is not MISSING


def _refuse_unseen_effects(trace: Trace, record: constants.Record, value: object, uses: Uses, subject: str) -> None:
    """Refuse changes that the op or the trace would miss: the op gets real objects, which Dynamo updates later."""
    state = State().add(value, tuple(dict.fromkeys(uses)))
    writes = trace.pending_writes()
    if changed := state.touches(writes):
        raise RuntimeError(
            f"{subject} holds `{writes[changed[0]]}`, which the compiled code changes before the op runs. The op would "
            "see the earlier value, so pass that value as an argument of its own."
        )

    def check_the_whole_graph() -> None:
        if tensor := trace.written_tensor(state.tensors):
            raise RuntimeError(
                f"{subject} cannot hold a tensor that the compiled code writes, as it does `{tensor}`. Make the tensor "
                "an argument of its own."
            )
        if not record.snapshot.objects:
            return
        attempt = trace.for_this_attempt("reads")
        reads = attempt[None] = attempt.get(None) or trace.reads()
        if changed := [place for place in reads if place in state.written]:
            raise changed_by_the_op(subject, reads[changed[0]])
        shared = (record.shared and record.shared()) or SharedValues()
        shared.add(state, reads)
        if shared:
            record.shared = keep(shared, [found.get() for found in record.snapshot.objects], record)

    trace.when_graph_ends(check_the_whole_graph)


_traced_token = run_while_tracing(_token_while_tracing)
