"""Chooses which calls of the target's kernels to experiment on, and keeps what is known of each kernel."""

import contextlib
import inspect
import math
import sys
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CellType, FrameType, FunctionType
from typing import Any

import torch

from ..._torch import dispatch
from ..._torch.dispatch import Arguments
from ..._torch.kernel_calls import is_in_backward
from ...kernels import memory
from ...kernels.call import FunctionCall, KernelCall, labelled_tensors
from ...kernels.intercept import OpInterceptor, Signatures
from ...kernels.memory import ZEROS, Allocations, Communicates
from ...kernels.passes import BackwardCall, ForwardCall, Proceed, is_kept, passes_intercepted
from ...kernels.sizes import SizeEqualities
from ...model.audit import CachedByAddress
from ...model.kernels import Label, Variation
from ...values.copying import map_tensors
from ...values.tensors import is_plain
from ..target.exercise import OwnError
from .discovery import Kernels

_MOST_REPEATS = 8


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
    may_be_cached: list[Label] = field(default_factory=list)
    """These arguments are still to be tried for a cache by their address."""
    cache: CachedByAddress | None = None
    example_calls: dict[int, ExampleCall] = field(default_factory=dict)
    """The key is the number of the op's earlier calls."""
    _orders: set[tuple[Label, tuple[int, ...]]] = field(default_factory=set)

    def note_layout(self, label: Label, tensor: torch.Tensor) -> None:
        self._orders.add((label, _order(tensor)))

    def is_usual_layout(self, label: Label, tensor: torch.Tensor) -> bool:
        """Return whether it is dense, with its dimensions in an order that the example has too."""
        return bool(order := _order(tensor)) and (label, order) in self._orders


OpHistories = defaultdict[str, OpHistory]


def _place(tensor: torch.Tensor) -> tuple[int, tuple[int, ...]]:
    return tensor.data_ptr(), tensor.stride()


def _order(tensor: torch.Tensor) -> tuple[int, ...]:
    order = tuple(tensor.dim_order())
    return order if tensor.permute(order).is_contiguous() else ()


class WouldOverrun(BaseException):
    """Ends a run before a kernel writes outside its tensors. Only an op's call can be moved between guard bands."""


class OnlyRepeats(BaseException):
    """Ends a run whose remaining calls repeat earlier ones, as the layers of a deep model do."""


class Watcher(OpInterceptor):
    """Hands each new call to `experiment`, with the number of that kernel's earlier calls."""

    def __init__(
        self,
        variation: Variation,
        signatures: Signatures,
        histories: OpHistories,
        experiment: Callable[[KernelCall, int], None],
        last_new_in_example: float = math.inf,
    ) -> None:
        super().__init__(self._consider, variation)
        self._signatures, self._histories, self._experiment = signatures, histories, experiment
        self._counts: Counter[str] = Counter()
        self._sites: set[object] = set()
        self._last_new_in_example, self.last_new = last_new_in_example, 0
        """This is the number of the last call that had new arguments or came from a new place."""
        self._kernels, self._is_busy = Kernels(), False
        self._given: set[tuple[int, tuple[int, ...]]] = set()
        """Holds the address and the strides of each tensor that a forward was given."""

    @contextlib.contextmanager
    def with_others(self, kernels: Kernels) -> Iterator[None]:
        """Watch the kernels that are no ops too."""
        self._kernels, earlier = kernels, sys.gettrace()
        launching = [function for function, known in kernels.functions.items() if known.launching]
        with self, passes_intercepted(launching, self._on_forward, self._on_backward):
            sys.settrace(self._on_frame if kernels.launchers else earlier)
            try:
                yield
            finally:
                sys.settrace(earlier)

    def _on_frame(self, frame: FrameType, *_: object) -> None:
        if (code := frame.f_code) in self._kernels.launchers:
            variables = frame.f_locals
            cells = tuple(CellType(variables.get(name)) for name in code.co_freevars)
            function = FunctionType(code, frame.f_globals, closure=cells)
            function.__qualname__ = self._kernels.launchers[code]
            arguments = {name: variables[name] for name in inspect.signature(function).parameters}
            self._consider_other(FunctionCall(function, arguments, self._variation))

    def _on_forward(self, function: Any, arguments: Arguments, proceed: Proceed) -> Any:
        self._given.update(map(_place, filter(is_plain, labelled_tensors(arguments).values())))
        if "forward" in self._kernels.functions[function].launching:
            wants = frozenset(name for name, value in arguments.items() if getattr(value, "requires_grad", 0) is True)
            self._consider_other(ForwardCall(function, arguments, self._variation, wants))
        return proceed(arguments)

    def _on_backward(self, function: Any, arguments: Arguments, proceed: Proceed) -> Any:
        if "backward" in self._kernels.functions[function].launching:
            tensors = ((label, tensor) for label, tensor in labelled_tensors(arguments).items() if is_plain(tensor))
            given = frozenset(label for label, arg in tensors if not is_kept(label) or _place(arg) in self._given)
            self._consider_other(BackwardCall(function, arguments, self._variation, given))
        return proceed(arguments)

    def _consider_other(self, call: KernelCall) -> None:
        if self._is_busy:
            return
        with dispatch.unobserved():
            call = call.varied(map_tensors(torch.Tensor.detach, dict(call.arguments)), call.variation)
            self._consider(call)
            history = self._histories[call.name]
            with self._busy():
                if history.overruns and not history.skipped and (run := call.attempt(ZEROS)) and run.overruns:
                    raise WouldOverrun

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        earlier, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = earlier

    def _consider(self, call: KernelCall) -> None:
        history = self._histories[call.name]
        self._counts[call.name] += 1
        self._note_place(call)
        if not all(map(is_plain, call.tensors.values())):
            history.skipped = "it takes a sparse, nested, quantized, meta or subclassed tensor"
        elif not history.skipped and self._signatures.admits(call.name, call.arguments):
            self.last_new = self._counts.total()
            try:
                with self._busy():
                    self._experiment(call, self._counts[call.name] - 1)
            except Communicates:
                history.skipped = "it communicates with other ranks"
            except Exception as error:  # the target must not swallow it or be blamed for it
                raise OwnError from error

    def _note_place(self, call: KernelCall) -> None:
        site = call.name, *((frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe()))
        # A backward pass ends at the first layer, which is the one that has saved the target's inputs.
        if site not in self._sites or is_in_backward():
            self._sites.add(site)
            self.last_new = self._counts.total()
        elif self._counts.total() > max(self.last_new, self._last_new_in_example) + _MOST_REPEATS:
            raise OnlyRepeats

    def proceed(self, call: KernelCall) -> Any:
        with self._busy():  # what an op launches is part of that op
            return self._proceed(call)

    def _proceed(self, call: KernelCall) -> Any:
        history = self._histories[call.name]
        if not history.overruns or history.skipped or call.may_alias:
            return call.launch(Allocations(ZEROS), call.arguments)  # what it leaves unwritten is the same in every run
        run = call.run(ZEROS)  # between guard bands, where its stray writes do no harm
        for label, written in run.arguments.items():
            memory.copy_into(call.tensors[label], written)
        return run.result
