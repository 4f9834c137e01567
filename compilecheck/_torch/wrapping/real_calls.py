"""Runs a function during a compile as it would run in the program, from which Dynamo hides some global state."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..own_code import never_a_frame
from .trace import Trace

Action = Callable[[], None]
T = TypeVar("T")

_DEVICES = ("cpu", "cuda", "xpu", "mps")


@contextlib.contextmanager
def as_in_the_program(trace: Trace) -> Iterator[None]:
    """Put back the torch function modes, the default device among them, and let `is_compiling` be false."""
    modes = [mode.value for mode in trace.translator.symbolic_torch_function_state.mode_stack if mode.source]
    with contextlib.ExitStack() as stack:
        if key := getattr(torch.compiler, "_IS_COMPILING", None):  # torch 2.16 keeps the flag for each thread
            if torch.compiler._IS_KEY_IN_TLS(key):
                torch.compiler._REMOVE_OBJ_FROM_TLS(key)
                stack.callback(torch.compiler._STASH_OBJ_IN_TLS, key, True)
        else:
            stack.callback(setattr, torch.compiler, "_is_compiling_flag", torch.compiler._is_compiling_flag)
            torch.compiler._is_compiling_flag = False
        for mode in modes:
            torch._C._push_on_torch_function_stack(mode)
            stack.callback(torch._C._pop_torch_function_stack)
        yield


@contextlib.contextmanager
def outside_of_export() -> Iterator[None]:
    """Compute on real tensors, of which the exported program records nothing."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


class Modes(NamedTuple):
    """Holds what a `with` block in compiled code changes for the calls inside it."""

    grad: bool
    inference: bool
    autocast: tuple[tuple[str, bool, torch.dtype], ...]

    @classmethod
    def now(cls) -> "Modes":
        autocast = tuple((name, torch.is_autocast_enabled(name), torch.get_autocast_dtype(name)) for name in _DEVICES)
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)

    def call(self, function: Callable[[], T]) -> T:
        if self == (now := self.now()):
            return function()
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for name, is_enabled, dtype in set(self.autocast) - set(now.autocast):
                stack.enter_context(torch.autocast(name, dtype, is_enabled))
            return function()


def torch_settings() -> Callable[[], bool]:
    """Return a function that tells whether the default dtype, the grad mode and the like are still as they are now."""
    check: Callable[[], bool] = torch._C._dynamo.guards.GlobalStateGuard().check
    return check


class RandomState:
    """Holds the state of the generators that Dynamo puts back after a compile."""

    def __init__(self) -> None:
        self._states = _generator_states()

    def advances(self) -> list[Action]:
        """Return, for each generator that has moved since, a function that sets it to where it is now."""
        return [
            functools.partial(set_state, state)
            for (set_state, state), (_, before) in zip(_generator_states(), self._states, strict=True)
            if not (torch.equal(state, before) if isinstance(state, torch.Tensor) else state == before)
        ]


def _generator_states() -> list[tuple[Callable[[Any], None], Any]]:
    states = [(random.setstate, random.getstate()), (torch.set_rng_state, torch.get_rng_state())]
    if torch.cuda.is_available():
        states.append((torch.cuda.set_rng_state, torch.cuda.get_rng_state()))
    return states


def before_the_first_run(trace: Trace, actions: list[Action]) -> None:
    """Have the frame's new code run these actions, once, before it calls the graph."""
    from torch._dynamo.codegen import PyCodegen

    if not actions or trace.is_export:
        return
    pending = list(actions)

    @never_a_frame
    def run() -> None:
        while pending:
            pending.pop(0)()

    name = trace.output.install_global("__compilecheck_once", run)
    code = PyCodegen(trace.output.root_tx)
    code.extend_output(code.load_function_name(name, True))
    code.call_function(0, False)
    code.pop_top()
    trace.output.pregraph_bytecode.extend(code.get_instructions())
