"""Times the torch operations that run inside custom ops, where no compiler reaches them."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._torch import custom_ops, dispatch
from ..._torch.dispatch import Arguments, Interceptor, Overload
from ...model.timings import RanInside
from ...values.copying import map_tensors
from ...values.tensors import is_plain
from ...values.walk import tensors_in
from ..target.exercise import exercise
from .usage import Site
from .workload import Workload, seconds_each

_FUSED_WITHOUT_THE_TAG = frozenset({
    "_log_softmax", "_softmax", "_to_copy", "amax", "amin", "argmax", "argmin", "cat", "gather", "index",
    "index_select", "linalg_vector_norm", "logsumexp", "masked_fill", "max", "mean", "min", "native_layer_norm", "prod",
    "stack", "std", "sum", "var", "var_mean",
})  # fmt: skip


@dataclass
class _Inside:
    operations: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0


class _Stopwatch(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self._seconds: dict[object, float] = {}
        self._current: _Inside | None = None
        self.insides: dict[str, _Inside] = defaultdict(_Inside)

    def on_custom_op(self, op: Overload, arguments: Arguments) -> Any:
        if self._current or custom_ops.is_traced_into(op.name()):
            return super().on_custom_op(op, arguments)
        self._current = self.insides[op.name()]
        try:
            return self.inside(op, arguments)
        finally:
            self._current = None

    def on_torch_op(self, op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._current and _can_be_fused(op):
            self._current.operations[op.overloadpacket.__name__] += 1
            self._current.seconds += self._seconds_for(op, (args, kwargs))
        return op(*args, **kwargs)

    def _seconds_for(self, op: Overload, given: Any) -> float:
        """Time the op in a loop, since a single call from within a dispatch mode takes several times as long."""
        key = op, tuple((arg.shape, arg.stride(), arg.dtype) for arg in tensors_in(given).values() if is_plain(arg))
        if key not in self._seconds:
            args, kwargs = map_tensors(torch.clone, given) if dispatch.declared_writes(op) else given
            step = functools.partial(op, *args, **kwargs)
            calls = 20 if seconds_each(step, 1) < 1e-3 else 1
            self._seconds[key] = min(seconds_each(step, calls) for _ in range(3))
        return self._seconds[key]


def _can_be_fused(op: Overload) -> bool:
    """Return whether inductor could fuse it. Allocations, views and a `contiguous()` before a launch do not count."""
    name = op.overloadpacket.__name__
    return name != "clone" and (dispatch.has_tag(op, "pointwise") or name.removesuffix("_") in _FUSED_WITHOUT_THE_TAG)


def time_inner_ops(workload: Workload, sites: Mapping[str, Sequence[Site]]) -> Iterator[RanInside]:
    stopwatch = _Stopwatch()
    if error := exercise(workload.subject, workload.call, stopwatch):
        raise error
    for name, inside in stopwatch.insides.items():
        if inside.operations and name in sites:
            calls = sum(site.calls for site in sites[name])
            yield RanInside(sites[name][0].call, calls, dict(inside.operations), inside.seconds)
