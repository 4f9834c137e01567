"""Reads what inductor has planned around custom ops: copies of their arguments, and gaps in its CUDA graphs."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch._inductor import config, ir
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V
from torch._ops import OpOverload
from torch.utils import _pytree

from ...model.timings import Partitioned
from .. import dispatch
from ..custom_ops import is_foreign

_PLACE = re.compile(r'File "(.+)", line (\d+)')


@dataclass(frozen=True)
class PlannedCopy:
    argument: str
    bytes: int
    device: torch.device
    strides: tuple[int, ...] | None
    """The copy has these strides, if it reorders the elements."""
    is_copied_back: bool


@dataclass(frozen=True)
class PlannedCall:
    op: str
    places: tuple[tuple[str, int], ...]
    """These lines led to the call, outermost first, if the graph has recorded them."""
    copies: tuple[PlannedCopy, ...]


@dataclass
class Schedules:
    calls: list[PlannedCall] = field(default_factory=list)
    partitions: list[Partitioned] = field(default_factory=list)
    error: Exception | None = None
    """This error kept a schedule from being read. Raising it would fail the user's compile."""

    def read(self) -> contextlib.AbstractContextManager[object]:
        generate = Scheduler.codegen

        def codegen(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                self._read(scheduler)
            except Exception as error:  # inductor's IR differs between releases; the caller gets `error`
                self.error = error
            return generate(scheduler, *args, **kwargs)

        return mock.patch.object(Scheduler, "codegen", codegen)

    def _read(self, scheduler: Any) -> None:
        nodes = [node for group in scheduler.nodes for node in group.get_nodes()]
        copies = {node.node.get_name(): node.node for node in nodes if _is_copy(node.node)}
        self.calls += (_planned(node.node, copies) for node in nodes if _custom_op(node.node))
        if config.triton.cudagraphs and config.graph_partition:
            reasons = ((scheduler.should_partition(node), _custom_op(_producer(node.node))) for node in nodes)
            self.partitions += (_partitioned(why, op) for why, op in reasons if why)


def _partitioned(why: str | bool, op: str | None) -> Partitioned:
    reason = why if isinstance(why, str) else ""
    return Partitioned(reason, op, is_tagged_unsafe="unsafe" in reason)


def _custom_op(operation: Any) -> str | None:
    op = operation.op_overload if isinstance(operation, ir.FallbackKernel) else None
    return str(op.name()) if isinstance(op, OpOverload) and is_foreign(op.name()) else None


def _producer(operation: Any) -> Any:
    """Return the node of the op that made this result, since each result has a node of its own."""
    return _producer(operation.inputs[0]) if isinstance(operation, ir.MultiOutput) else operation


def _is_copy(operation: Any) -> bool:
    """Return whether the node loads from one buffer and computes nothing."""
    if not isinstance(operation, ir.ComputedBuffer) or type(operation.data) is not ir.Pointwise:
        return False
    count = operation.data.inner_fn_opcount()
    return set(count.used_ops) == {"load"} and len(count.read_buffers) == 1


def _planned(kernel: Any, copies: dict[str, Any]) -> PlannedCall:
    args, kwargs = kernel.unflatten_args(kernel.inputs, kernel.constant_args)
    arguments = dispatch.named(kernel.op_overload, tuple(args), kwargs)
    trace = kernel.fx_node.meta.get("stack_trace") or ""
    places = tuple((file, int(line)) for file, line in _PLACE.findall(trace))
    return PlannedCall(kernel.op_overload.name(), places, tuple(_copies_among(arguments, copies)))


def _copies_among(arguments: dict[str, Any], copies: dict[str, Any]) -> Iterator[PlannedCopy]:
    for name, value in arguments.items():
        for tensor in _pytree.tree_leaves(value):
            # Several ops may read one copy, which is then counted for the first.
            if isinstance(tensor, ir.IRNode) and (copy := copies.pop(tensor.get_name(), None)):
                (load,), (store,) = copy.get_read_writes().reads, copy.get_read_writes().writes
                strides = tuple(map(_hint, tensor.get_stride())) if load.index != store.index else None
                goes_back = any(
                    copy.get_name() in other.get_read_names() and other.get_mutation_names()
                    for other in copies.values()
                )
                size = _hint(copy.get_numel()) * copy.get_dtype().itemsize
                yield PlannedCopy(name, size, copy.get_device(), strides, goes_back)


def _hint(size: Any) -> int:
    sizes = V.graph.sizevars
    estimate = sizes.optimization_hint if hasattr(sizes, "optimization_hint") else sizes.size_hint
    return int(estimate(size, fallback=1))
