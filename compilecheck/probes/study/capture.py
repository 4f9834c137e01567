"""Catching the calls of the function or op whose contract is to be learned."""

import builtins
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._torch import dispatch
from ..._torch.dispatch import Arguments, Overload
from ...model.studies import CAPTURE, Entangled
from ...values.copying import copied, map_tensors
from ...values.snapshots import Snapshot
from ...values.tensors import is_plain
from ...values.walk import tensors_in, walk
from ..audit.memory import ONES, Allocations, may_be_index
from ..audit.specimen import Specimen, labelled_tensors
from ..audit.watcher import Signatures
from .alterations import tensors_among


class FunctionCall(Specimen):
    """A call of a function that is no op yet, and so might write any argument."""

    @functools.cached_property
    def declared(self) -> list[str]:
        return list(labelled_tensors(self.arguments))

    @functools.cached_property
    def blank(self) -> list[str]:
        """Indices that are all -1 look like the filling too."""
        return [label for label in super().blank if not may_be_index(self.tensors[label])]

    @property
    def may_alias(self) -> bool:
        return False

    def launch(self, allocations: Allocations, arguments: Arguments) -> Any:
        with allocations, torch.no_grad():
            return self.op(**arguments)


class Capture:
    """To be made before the copy is imported. `op` is the name of one that exists already."""

    def __init__(self, op: str | None) -> None:
        self._op = op
        self._caught: list[Specimen] | None = None
        self._signatures = Signatures(0)
        self._hidden: dict[str, torch.Tensor] = {}
        self._passes_gradients = False
        self._writes: dict[str, None] = {}
        setattr(builtins, CAPTURE, self._decorate)

    @contextlib.contextmanager
    def catching(self, caught: list[Specimen], most: int, hidden: dict[str, torch.Tensor]) -> Iterator[None]:
        """`hidden` are tensors that the function might write without being given them."""
        self._caught, self._signatures, self._hidden = caught, Signatures(most), hidden
        try:
            with _Catcher(self._op, functools.partial(self._keep, Specimen)):
                yield
        finally:
            self._caught = None

    def entanglement(self, example: Specimen, reads: tuple[str, ...]) -> Entangled:
        could = isinstance(example, FunctionCall) and _is_differentiable(example)
        return Entangled(self._passes_gradients, could, tuple(self._writes), reads)

    def _decorate(self, function: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            if not self._keep(FunctionCall, function, bound.arguments):
                return function(*args, **kwargs)
            given = {dispatch.storage_of(one) for one in tensors_among(bound.arguments).values() if is_plain(one)}
            others = {name: one for name, one in self._hidden.items() if dispatch.storage_of(one) not in given}
            state = Snapshot(walk(others.items()))
            result = function(*args, **kwargs)
            self._writes |= dict.fromkeys(state.written())
            self._passes_gradients |= any(tensor.grad_fn for tensor in tensors_in(result).values())
            return result

        return call

    def _keep(self, kind: type[Specimen], op: Any, arguments: Arguments) -> bool:
        if self._caught is None or not self._signatures.admits("", arguments):
            return False
        with dispatch.unobserved():
            self._caught.append(kind(op, copied(map_tensors(torch.Tensor.detach, dict(arguments)))))
        return True


class _Catcher(Allocations):
    """Fills what `empty` returns, so that an out-parameter can be told from an input."""

    def __init__(self, name: str | None, keep: Callable[[Overload, Arguments], object]) -> None:
        super().__init__(ONES, guard=True)
        self._name, self._keep = name, keep

    def on_custom_op(self, op: Overload, arguments: Arguments) -> Any:
        if op.name().partition(".")[0] == self._name or op.name() == self._name:
            self._keep(op, arguments)
        return super().on_custom_op(op, arguments)


def _is_differentiable(example: Specimen) -> bool:
    def tracked(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().requires_grad_(tensor.is_floating_point()).clone()

    try:
        with torch.enable_grad():
            arguments = map_tensors(tracked, dict(example.arguments))
            given = {tensor.grad_fn for tensor in tensors_in(arguments).values()}
            result = example.op(**arguments)
    except Exception:
        return False
    return any(tensor.grad_fn and tensor.grad_fn not in given for tensor in tensors_in(result).values())
