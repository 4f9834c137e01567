"""Chooses which calls of the target's ops to experiment on, and keeps what is known of each op."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ...kernels import memory
from ...kernels.call import KernelCall
from ...kernels.intercept import OpInterceptor, Signatures
from ...kernels.memory import ZEROS, Allocations, Communicates
from ...kernels.sizes import SizeEqualities
from ...model.kernels import Label, Variation
from ...values.tensors import is_plain
from ..target.exercise import OwnError


@dataclass(frozen=True)
class ExampleCall:
    """Holds the sizes of an op's call on the example inputs."""

    equalities: SizeEqualities
    output_shapes: list[torch.Size]


@dataclass
class OpHistory:
    skipped: str | None = None
    """This says why the op is not audited, if it is not."""
    was_examined: bool = False
    uses_gpu: bool = False
    overruns: bool = False
    is_unsteady: bool = False
    """Equal calls have given different results."""
    example_calls: dict[int, ExampleCall] = field(default_factory=dict)
    """The key is the number of the op's earlier calls."""
    _orders: set[tuple[Label, tuple[int, ...]]] = field(default_factory=set)

    def note_layout(self, label: Label, tensor: torch.Tensor) -> None:
        self._orders.add((label, _order(tensor)))

    def is_usual_layout(self, label: Label, tensor: torch.Tensor) -> bool:
        """Return whether it is dense, with its dimensions in an order that the example has too."""
        return bool(order := _order(tensor)) and (label, order) in self._orders


OpHistories = defaultdict[str, OpHistory]


def _order(tensor: torch.Tensor) -> tuple[int, ...]:
    order = tuple(tensor.dim_order())
    return order if tensor.permute(order).is_contiguous() else ()


class Watcher(OpInterceptor):
    """Hands each new call to `experiment`, with the number of that op's earlier calls."""

    def __init__(
        self,
        variation: Variation,
        signatures: Signatures,
        histories: OpHistories,
        experiment: Callable[[KernelCall, int], None],
    ) -> None:
        super().__init__(self._consider, variation)
        self._signatures, self._histories, self._experiment = signatures, histories, experiment
        self._counts: Counter[str] = Counter()

    def _consider(self, call: KernelCall) -> None:
        history = self._histories[call.name]
        self._counts[call.name] += 1
        if not all(map(is_plain, call.tensors.values())):
            history.skipped = "it takes a sparse, nested, quantized, meta or subclassed tensor"
        elif not history.skipped and self._signatures.admits(call.name, call.arguments):
            try:
                self._experiment(call, self._counts[call.name] - 1)
            except Communicates:
                history.skipped = "it communicates with other ranks"
            except Exception as error:  # the target must not swallow it or be blamed for it
                raise OwnError from error

    def proceed(self, call: KernelCall) -> Any:
        history = self._histories[call.name]
        if not history.overruns or history.skipped or call.may_alias:
            return call.launch(Allocations(ZEROS), call.arguments)  # what it leaves unwritten is the same in every run
        run = call.run(ZEROS)  # between guard bands, where its stray writes do no harm
        for label, written in run.arguments.items():
            memory.copy_into(call.tensors[label], written)
        return run.result
