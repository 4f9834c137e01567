"""Finds the kernels that a target calls: its ops, its `autograd.Function`s, and functions that launch other code."""

import contextlib
import inspect
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType
from typing import Any

from ..._torch import dispatch
from ..._torch.dispatch import Arguments, Interceptor, Overload
from ...kernels.memory import holds_memory
from ...kernels.passes import Proceed, autograd_functions, passes_intercepted
from ...model.code import Frame, Owner
from ...values.classes import looks_like_address
from ...values.walk import holds_tensors
from ..launches import is_part_of_a_triton_launch, launching_frame
from ..target.calls import MOST_CALLS_EXPLORED
from ..target.describe import Describer
from ..target.exercise import exercise
from ..target.subject import Subject


class OpCounter(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.ops: Counter[str] = Counter()
        self.collectives = self.operations = self.bytes_made = 0
        self.is_inside_op = False

    def on_custom_op(self, op: Overload, arguments: Arguments) -> Any:
        self.ops[op.name()] += 1
        self.is_inside_op = True
        try:
            return super().on_custom_op(op, arguments)
        finally:
            self.is_inside_op = False

    def on_torch_op(self, op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.operations += 1
        self.collectives += dispatch.is_collective(op)
        result = op(*args, **kwargs)
        self.bytes_made += result.nbytes if holds_memory(result) and not op.is_view else 0
        return result


@dataclass
class AutogradFunction:
    stack: tuple[Frame, ...]
    """This leads to its first call."""
    launching: set[str] = field(default_factory=set)
    """These passes launch Triton or native code themselves."""
    ops: set[str] = field(default_factory=set)
    communicates: bool = False


@dataclass
class Kernels:
    ops: Counter[str] = field(default_factory=Counter)
    functions: dict[Any, AutogradFunction] = field(default_factory=dict)
    launchers: dict[CodeType, str] = field(default_factory=dict)
    """Maps the code of each function that launches Triton or native code to its name."""
    takes_addresses: bool = False
    """The user's own code calls `data_ptr` outside any op."""
    error: BaseException | None = None
    operations: int = 0
    """The first call runs this many of torch's operations."""
    bytes_made: int = 0
    """Their results have this many bytes in all."""

    def only_ops(self) -> "Kernels":
        """Return the ops, and the Functions whose gradient is made of ops."""
        around_ops = {kind: known for kind, known in self.functions.items() if known.ops}
        functions = {kind: AutogradFunction(known.stack, ops=known.ops) for kind, known in around_ops.items()}
        return replace(self, functions=functions, launchers={})


def own_functions(describer: Describer) -> list[Any]:
    """Return the Functions of the user and of libraries."""
    files = ((kind, inspect.unwrap(kind.forward).__code__.co_filename) for kind in autograd_functions())
    return [kind for kind, file in files if describer.owner(file, module=kind.__module__).can_be_blamed]


def discover(subject: Subject) -> Kernels:
    finder = _Finder(subject.describer)
    for call in subject.calls[:MOST_CALLS_EXPLORED]:
        finder.found.error = finder.found.error or exercise(subject, call, finder.watching())
        finder.found.operations = finder.found.operations or finder.counter.operations
        finder.found.bytes_made = finder.found.bytes_made or finder.counter.bytes_made
    return finder.found


class _Finder:
    """Notices each time that a tensor's memory leaves torch, and looks outwards for the kernel that this is part of."""

    def __init__(self, describer: Describer) -> None:
        self._describer, self.counter = describer, OpCounter()
        self.found = Kernels(self.counter.ops)
        self._passes: list[tuple[AutogradFunction, str]] = []
        self._launching: set[FrameType] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        earlier = sys.getprofile()
        with self.counter, passes_intercepted(own_functions(self._describer), self._on_forward, self._on_backward):
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                sys.setprofile(earlier)
                self._launching.clear()

    def _on_forward(self, function: Any, arguments: Arguments, proceed: Proceed) -> Any:
        if function not in self.found.functions and not self.counter.is_inside_op:
            self.found.functions[function] = AutogradFunction(self._describer.stack_beneath(exercise.__code__))
        return self._in_pass(function, "forward", arguments, proceed)

    def _on_backward(self, function: Any, arguments: Arguments, proceed: Proceed) -> Any:
        return self._in_pass(function, "backward", arguments, proceed)

    def _in_pass(self, function: Any, name: str, arguments: Arguments, proceed: Proceed) -> Any:
        if not (known := self.found.functions.get(function)):
            return proceed(arguments)
        ops, collectives = self.counter.ops.copy(), self.counter.collectives
        self._passes.append((known, name))
        try:
            return proceed(arguments)
        finally:
            self._passes.pop()
            known.ops.update(self.counter.ops - ops)
            known.communicates |= self.counter.collectives > collectives

    def _on_event(self, frame: FrameType, event: str, value: Any) -> None:
        if launching := launching_frame(frame, event, value):
            self._on_launch(launching, takes_address=event == "c_call" and value.__name__ == "data_ptr")
        elif event == "return" and frame in self._launching:
            self._launching.remove(frame)
            if self._is_kernel(frame, value):
                self.found.launchers[frame.f_code] = self._describer.start_of(frame.f_code).function
            elif frame.f_back and frame.f_code.co_name != "<module>":
                self._launching.add(frame.f_back)

    def _owner(self, frame: FrameType) -> Owner:
        return self._describer.owner(frame.f_code.co_filename, module=str(frame.f_globals.get("__name__")))

    def _on_launch(self, frame: FrameType, *, takes_address: bool = False) -> None:
        if self.counter.is_inside_op or not (owner := self._owner(frame)).can_be_blamed:
            return
        self.found.takes_addresses |= takes_address and owner is Owner.USER
        if self._passes:
            known, name = self._passes[-1]
            known.launching.add(name)
        else:
            self._launching.add(frame)

    def _is_kernel(self, frame: FrameType, result: object) -> bool:
        """Return whether the function takes tensors, and returns some or is the user's and writes them."""
        code, owner = frame.f_code, self._owner(frame)
        if is_part_of_a_triton_launch(frame):
            return False
        if not owner.can_be_blamed or code.co_flags & inspect.CO_GENERATOR or code.co_name in ("__init__", "<lambda>"):
            return False
        values = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
        # A replay would hand the kernel an address that is not that of its copy.
        has_address = any(map(looks_like_address, values))
        gives_tensors = holds_tensors(result) or (result is None and owner is Owner.USER)
        return gives_tensors and not has_address and holds_tensors(values)
