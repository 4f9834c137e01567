"""Times each `custom_op` and its kernel. The difference between the two is the dispatch overhead."""

import contextlib
import inspect
import operator
import time
import timeit
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch._library.custom_ops import OPDEFS

from ...model.timings import Wrapper
from ..wrapping.schemas import schema_of, suits_fast_path


@dataclass
class OpTimes:
    wrapper: Wrapper
    approach: float = 0.0
    """Each call spends this many seconds before the outer timer starts."""
    calls: int = 0
    outside: float = 0.0
    inside: float = 0.0
    _kernel_seconds: list[float] = field(default_factory=list)

    def reset(self) -> None:
        self.calls, self.outside, self.inside = 0, 0.0, 0.0

    def around_op(self, op: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            self._kernel_seconds.clear()
            began = time.perf_counter()
            result = op(*args, **kwargs)
            whole, inside = time.perf_counter() - began + self.approach, sum(self._kernel_seconds)
            self.calls, self.outside, self.inside = self.calls + 1, self.outside + whole - inside, self.inside + inside
            return result

        return timed

    def around_kernel(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            result = kernel(*args, **kwargs)
            self._kernel_seconds.append(time.perf_counter() - began)
            return result

        return timed


@contextlib.contextmanager
def ops_timed(names: Iterable[str]) -> Iterator[dict[str, OpTimes]]:
    """Time those of the named ops that go through torch's Python dispatch."""
    with contextlib.ExitStack() as stack:
        # Otherwise Dynamo would compile the timers, wherever a graph break leaves it looking for frames.
        stack.enter_context(torch.compiler.set_stance("eager_on_recompile"))
        times = {}
        for name in names:
            if (definition := OPDEFS.get(name)) and not getattr(definition, "_fast", None):
                times[name] = OpTimes(_wrapper(definition), _approach(definition._opoverload))
                _instrument(definition, times[name], stack)
        yield times


def _wrapper(definition: Any) -> Wrapper:
    if not suits_fast_path(schema_of(definition._opoverload)):
        return Wrapper.TORCH_WITH_RARE_TYPES
    return Wrapper.OURS_ON_THE_SLOW_PATH if hasattr(definition, "_fast") else Wrapper.TORCH


def _approach(overload: Any) -> float:
    """Return the seconds that compiled code spends per call on `torch.ops.a.b.default` and its `__call__`."""
    idle, look_up = OpTimes(Wrapper.TORCH), operator.attrgetter(str(overload))
    with mock.patch.object(overload, "_op", idle.around_op(int)):
        whole = min(timeit.repeat(lambda: look_up(torch.ops)(), number=100, repeat=5)) / 100
    return max(whole - idle.outside / idle.calls, 0)


def _instrument(definition: Any, times: OpTimes, stack: contextlib.ExitStack) -> None:
    overload = definition._opoverload
    stack.enter_context(mock.patch.object(overload, "_op", times.around_op(overload._op)))
    stack.enter_context(mock.patch.dict(definition._backend_fns))
    for device, wrapped in list(definition._backend_fns.items()):
        kernel = inspect.getclosurevars(wrapped.__wrapped__).nonlocals["fn"]
        definition.register_kernel(device, times.around_kernel(kernel))
