"""Catching the calls of the function or op whose contract is to be learned."""

import builtins
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._torch import dispatch
from ...kernels.intercept import OpInterceptor, Signatures
from ...model.studies import CAPTURE, Entangled
from ...values.copying import copied, map_tensors
from ...values.snapshots import Snapshot
from ...values.tensors import is_plain
from ...values.walk import tensors_in, walk
from ..audit.specimen import FunctionCall, KernelCall
from .alterations import tensors_among


class Capture:
    """To be made before the copy is imported. `op` is the name of one that exists already."""

    def __init__(self, op: str | None) -> None:
        self._op = op
        self._caught: list[KernelCall] | None = None
        self._signatures = Signatures(0)
        self._hidden: dict[str, torch.Tensor] = {}
        self._passes_gradients = False
        self._writes: dict[str, None] = {}
        setattr(builtins, CAPTURE, self._decorate)

    @contextlib.contextmanager
    def catching(self, caught: list[KernelCall], most: int, hidden: dict[str, torch.Tensor]) -> Iterator[None]:
        """`hidden` are tensors that the function might write without being given them."""
        self._caught, self._signatures, self._hidden = caught, Signatures(most), hidden
        try:
            with OpInterceptor(self._on_op, guard=True):
                yield
        finally:
            self._caught = None

    def entanglement(self, example: KernelCall, reads: tuple[str, ...]) -> Entangled:
        could = isinstance(example, FunctionCall) and _is_differentiable(example)
        return Entangled(self._passes_gradients, could, tuple(self._writes), reads)

    def _decorate(self, function: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            if not self._keep(FunctionCall(function, bound.arguments)):
                return function(*args, **kwargs)
            given = {dispatch.storage_of(one) for one in tensors_among(bound.arguments).values() if is_plain(one)}
            others = {name: one for name, one in self._hidden.items() if dispatch.storage_of(one) not in given}
            state = Snapshot(walk(others.items()))
            result = function(*args, **kwargs)
            self._writes |= dict.fromkeys(state.written())
            self._passes_gradients |= any(tensor.grad_fn for tensor in tensors_in(result).values())
            return result

        return call

    def _on_op(self, call: KernelCall) -> None:
        if self._op in (call.name, call.name.partition(".")[0]):
            self._keep(call)

    def _keep(self, call: KernelCall) -> bool:
        if self._caught is None or not self._signatures.admits("", call.arguments):
            return False
        with dispatch.unobserved():
            arguments = copied(map_tensors(torch.Tensor.detach, dict(call.arguments)))
        self._caught.append(call.varied(arguments, call.variation))
        return True


def _is_differentiable(example: KernelCall) -> bool:
    def tracked(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().requires_grad_(tensor.is_floating_point()).clone()

    try:
        with torch.enable_grad():
            arguments = map_tensors(tracked, dict(example.arguments))
            given = {tensor.grad_fn for tensor in tensors_in(arguments).values()}
            result = example.kernel(**arguments)
    except Exception:
        return False
    return any(tensor.grad_fn and tensor.grad_fn not in given for tensor in tensors_in(result).values())
