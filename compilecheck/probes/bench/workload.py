"""Repeats one call of the target, forward and backward, with as little overhead as possible."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._torch import isolation
from ..._torch.gpu import synchronize
from ...model.log import log_error
from ...values.scopes import container_scopes, object_scopes
from ...values.snapshots import Change
from ...values.tensors import is_plain, same_bytes
from ...values.walk import tensors_in
from ..target.calls import Call
from ..target.gradients import incoming_gradients
from ..target.observation import Observation
from ..target.subject import Subject, invoke

Function = Callable[..., Any]
Step = Callable[[], None]

_MOST_CALLS_WITH_STATE = 20
"""Values that drift further may overflow or turn denormal, which changes the speed."""


class Workload:
    def __init__(self, subject: Subject, reference: Observation) -> None:
        self.subject, self.call = subject, subject.calls[0]
        with isolation.uncompiled(), subject.fresh(self.call) as twin:
            start = subject.state.start
            outputs = tensors_in(output := invoke(subject.target, twin), open_=object_scopes)
            grows = any(map(_grows, start.changes()))
            pairs = zip(self._inputs(self.call), self._inputs(twin), strict=False)
            writes = start.written() or not all(same_bytes(given, used) for given, used in pairs if is_plain(used))
            self._unwritten_twin = None if grows or writes else twin
        roots = {label: tensor for label, tensor in outputs.items() if tensor.grad_fn and reference.ran_backward}
        # Looking into objects takes time, which would count as the target's.
        self._open = container_scopes if roots.keys() <= tensors_in(output).keys() else object_scopes
        self._incoming = dict(zip(roots, incoming_gradients(list(roots.values())), strict=True))
        tensors = (*outputs.values(), *self._inputs(twin), *subject.kept_tensors)
        self.device: torch.device = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))
        self.most_calls = None if self._unwritten_twin else 1 if grows else self._most_calls_with_state()
        """This limits the calls in a row, if the target writes to its inputs or to its state."""

    @property
    def has_backward(self) -> bool:
        return bool(self._incoming)

    @contextlib.contextmanager
    def steps(self, function: Function) -> Iterator[Step]:
        """Yield a function that runs one step. Each run of steps starts from the same values."""
        unwritten = self._unwritten_twin
        with contextlib.nullcontext(unwritten) if unwritten else self.subject.fresh(self.call) as twin:
            leaves = [tensor for tensor in (*self._inputs(twin), *self.subject.kept_tensors) if tensor.is_leaf]
            learning, args, kwargs = [leaf for leaf in leaves if leaf.requires_grad], twin.args, twin.kwargs

            def forward() -> None:
                function(*args, **kwargs)

            def forward_and_backward() -> None:
                outputs = tensors_in(function(*args, **kwargs), open_=self._open)
                torch.autograd.backward([outputs[label] for label in self._incoming], list(self._incoming.values()))
                for leaf in learning:
                    leaf.grad = None

            yield forward_and_backward if self._incoming else forward

    def seconds(self, function: Function, calls: int = 1) -> float:
        with self.steps(function) as step:
            return seconds_each(step, calls)

    def _inputs(self, call: Call) -> list[torch.Tensor]:
        return list(tensors_in([call.args, call.kwargs]).values())

    def _most_calls_with_state(self) -> int:
        try:
            with isolation.uncompiled():
                self.seconds(self.subject.target, _MOST_CALLS_WITH_STATE)
        except Exception as error:  # the target may raise anything, as when its cache fills up
            log_error("The target, called many times,", error)
            return 1
        return _MOST_CALLS_WITH_STATE


def _grows(change: Change) -> bool:
    """Return whether the call has put tensors of other sizes into the state, as it does with a cache."""
    before, after = (tensors_in(value, open_=object_scopes).values() for value in (change.before, change.after))
    return [tensor.numel() for tensor in before] != [tensor.numel() for tensor in after]


def seconds_each(step: Callable[[], object], calls: int) -> float:
    synchronize()
    began = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize()
    return (time.perf_counter() - began) / calls
