"""Finds the ops that need a backward, and checks the backwards of ops and of `autograd.Function`s."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from ..._torch import autograd, dispatch
from ..._torch.autograd import nodes_under
from ..._torch.dispatch import Arguments, Overload
from ...kernels.call import labelled_tensors
from ...kernels.intercept import Signatures
from ...kernels.passes import Proceed, passes_intercepted
from ...model.audit import BackwardMissing, Examined, Gap, KernelKind
from ...model.events import Emit, Unchecked
from ...model.kernels import Variation
from ...values.tensors import is_plain
from ...values.walk import tensors_in
from ..target.calls import Call
from ..target.exercise import OwnError, describe_call, exercise
from ..target.gradients import roots_of
from ..target.subject import Subject
from .derivatives import MOST_DIFFERENTIATED, Derivatives, RecordedCall, snapshot, too_large
from .describing import described_pass
from .discovery import Kernels
from .watcher import OpHistories

Edge = tuple[Any, int]
"""An edge is a node of the autograd graph and the number of one of its outputs."""


class Backwards:
    def __init__(self, subject: Subject, kernels: Kernels, histories: OpHistories, emit: Emit) -> None:
        self._subject, self._histories, self._describer, self._emit = subject, histories, subject.describer, emit
        self._signatures = Signatures(MOST_DIFFERENTIATED)
        self._kernels, self._functions = kernels, list[tuple[type, RecordedCall]]()
        self._applied: list[tuple[list[Edge], RecordedCall]] = []
        self._own_roots: list[torch.Tensor] = []
        """The target has run a backward pass from these itself, as a training step does."""
        self._op_calls, self._is_experimenting = autograd.OpCalls(self._on_op, self._on_backward), False
        self._suspects: list[tuple[list[Any], BackwardMissing]] = []
        """Each of these is reported if a gradient reaches one of its nodes."""
        self._gaps: dict[str, BackwardMissing] = {}

    def follow(self, calls: Iterable[Call]) -> None:
        for call in calls:
            exercise(self._subject, call, self._watching(), self._finish)
        for name in self._signatures.capped:
            reason = f"only {MOST_DIFFERENTIATED} distinct calls are differentiated"
            self._emit(Unchecked(f"the backward of further calls of `{name}`", reason))

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        with self._op_calls, passes_intercepted(self._kernels.functions, self._on_forward, None):
            yield

    def _on_backward(self, tensors: object) -> None:
        self._own_roots += () if self._is_experimenting else roots_of(tensors)

    def _finish(self, output: object) -> None:
        roots, self._own_roots = [*roots_of(output), *self._own_roots], []
        reached = set(nodes_under(roots))
        edges = {*map(_edge, roots), *(edge for node in reached for edge in node.next_functions)}
        for outputs, recorded in self._applied:
            self._try(recorded, functools.partial(_is_among, outputs, edges))
        for function, recorded in self._functions:
            numbers = {number for node, number in edges if autograd.function_of_node(node) is function}
            has_run = self._try(recorded, functools.partial(_has_number, numbers))
            if has_run and numbers and not self._kernels.functions[function].launching:  # else its passes are listed
                self._emit(Examined(recorded.name, Variation()))
        self._applied.clear()
        self._functions.clear()
        needed = [missing for nodes, missing in self._suspects if not nodes or reached.intersection(nodes)]
        for missing in dict.fromkeys(needed):
            self._emit(missing)
        self._suspects.clear()

    def _wants_gradients(self, arguments: Mapping[str, Any]) -> bool:
        needed = any(tensor.requires_grad for tensor in labelled_tensors(arguments).values())
        return needed and torch.is_grad_enabled() and not self._is_experimenting

    def _on_op(self, op: Overload, arguments: Arguments) -> Any:
        if not self._wants_gradients(arguments) or self._histories[op.name()].skipped:
            return dispatch.call(op, arguments)
        if not autograd.has_backward(op):
            earlier = {tensor.grad_fn for tensor in labelled_tensors(arguments).values()}
            result = dispatch.call(op, arguments)
            with self._experimenting():
                self._suspect(op, arguments, result, earlier)
            return result
        if not self._signatures.admits(op.name(), arguments):
            return dispatch.call(op, arguments)
        before, result = snapshot(arguments), dispatch.call(op, arguments)
        if before is None:
            self._emit(too_large(op.name()))
        else:
            stack = self._describer.stack_beneath(exercise.__code__)
            describe = functools.partial(describe_call, op, before, Variation(), self._describer, stack)
            recorded = RecordedCall(op.name(), functools.partial(dispatch.call, op), before, describe, [op.name()])
            self._applied.append((list(map(_edge, tensors_in(result).values())), recorded))
        return result

    def _on_forward(self, function: Any, arguments: Arguments, proceed: Proceed) -> Any:
        known, name = self._kernels.functions[function], function.__qualname__
        wants = any(tensor.requires_grad for tensor in labelled_tensors(arguments).values())
        if self._is_experimenting or not wants or not self._signatures.admits(name, arguments):
            return proceed(arguments)
        if known.communicates:
            self._emit(Unchecked(f"the backward of `{name}`", "it communicates with other ranks"))
        elif (before := snapshot(arguments)) is None:
            self._emit(too_large(name))
        else:
            kind, inside = KernelKind.AUTOGRAD_FUNCTION, [*known.ops, *(f"{name}.{part}" for part in known.launching)]
            describe = functools.partial(described_pass, function, kind, before, known.stack, self._describer)
            recorded = RecordedCall(name, lambda given: function.apply(*given.values()), before, describe, inside)
            self._functions.append((function, recorded))
        return proceed(arguments)

    def _suspect(self, op: Overload, arguments: Arguments, result: object, earlier_nodes: set[Any]) -> None:
        nodes = [tensor.grad_fn for tensor in tensors_in(result).values() if tensor.grad_fn]
        if not nodes and not self._writes_an_intermediate(op, arguments):
            return
        if (missing := self._gaps.get(op.name())) is None:
            argument = next(label for label, tensor in labelled_tensors(arguments).items() if tensor.requires_grad)
            gap = _gap(op, set(nodes) - earlier_nodes)
            missing = self._gaps[op.name()] = BackwardMissing(
                describe_call(op, arguments, Variation(), self._describer), argument, gap
            )
        self._suspects.append((nodes, missing))

    def _writes_an_intermediate(self, op: Overload, arguments: Arguments) -> bool:
        """Return whether the op writes an intermediate. Buffers and parameters get no gradient for that on purpose."""
        kept = {dispatch.storage_of(tensor) for tensor in self._subject.kept_tensors}
        written = labelled_tensors({name: arguments[name] for name in dispatch.declared_writes(op)}).values()
        floats = (tensor for tensor in written if is_plain(tensor) and tensor.is_floating_point())
        return any(dispatch.storage_of(arg) not in kept and not (arg.is_leaf and arg.requires_grad) for arg in floats)

    def _try(self, recorded: RecordedCall, is_used: Callable[[int, torch.Tensor], bool]) -> bool:
        """Check the call's gradients, and return whether that was safe to do."""
        if any(self._histories[name].overruns or self._histories[name].skipped for name in recorded.ops):
            return False
        with self._experimenting():
            for event in Derivatives(recorded, is_used).events():
                self._emit(event)
        return True

    @contextlib.contextmanager
    def _experimenting(self) -> Iterator[None]:
        self._is_experimenting = True
        try:
            with self._op_calls.paused():
                yield
        except Exception as error:  # the target must not swallow it or be blamed for it
            raise OwnError from error
        finally:
            self._is_experimenting = False


def _edge(tensor: torch.Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def _is_among(outputs: list[Edge], edges: set[Edge], place: int, _: torch.Tensor) -> bool:
    return place < len(outputs) and outputs[place] in edges


def _has_number(numbers: set[int], _: int, output: torch.Tensor) -> bool:
    return output.output_nr in numbers


def _gap(op: Overload, new_nodes: set[Any]) -> Gap:
    if not new_nodes:
        return Gap.UNRECORDED_WRITE
    if autograd.backward_raises(op):
        return Gap.RAISES
    # Any other node is that of a torch operation in the kernel, which the compiler does not see.
    return Gap.DROPPED if all(map(autograd.only_warns, new_nodes)) else Gap.DROPPED_WHEN_COMPILED
