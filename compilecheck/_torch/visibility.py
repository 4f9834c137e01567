"""Tells which parts of a real, uncompiled run Dynamo would see, and which path it would take there."""

import functools
import itertools
import traceback
import types
from typing import Any

import torch

# Dynamo follows these into the code they call: modules, autograd functions, checkpoints, decorators.
# `torch.compiler.disable` is among them so that what it hides is known before it is removed.
_PASS_THROUGH = (
    "torch.nn.modules.", "torch.nn.utils.parametrize", "torch.autograd.function", "torch.utils.checkpoint",
    "torch.utils._contextlib", "torch.amp.", "torch.cuda.amp.", "torch._compile",
    "torch._dynamo.eval_frame", "torch._dynamo.external_utils",
)  # fmt: skip
_ENGINE = ("torch._tensor", "torch.autograd", "torch.autograd.graph")


def passes_through(module: str) -> bool:
    """Return whether code called from this module of torch's is traced too. An op's body, for example, is not."""
    return module.startswith(_PASS_THROUGH)


def runs_function_backward(frame: types.FrameType) -> bool:
    """Return whether this frame calls an `autograd.Function`'s backward, which Dynamo traces with its forward."""
    return frame.f_globals.get("__name__") == "torch.autograd.function"


def starts_backward(frame: types.FrameType, call: types.FrameType) -> bool:
    """Return whether the call, such as `loss.backward()`, runs an `autograd.Function`'s backward in this frame."""
    if not runs_function_backward(frame):
        return False
    between = itertools.takewhile(lambda outer: outer is not call.f_back, (f for f, _ in traceback.walk_stack(frame)))
    return all(outer.f_globals.get("__name__") in _ENGINE for outer in list(between)[1:])


def skips_autograd() -> bool:
    return not getattr(torch._dynamo.config, "trace_autograd_ops", True)


def captures_whole(module: str) -> bool:
    """Return whether Dynamo records a call into this module as one node, as it does a Triton launch."""
    return module.partition(".")[0] == "triton"


def traceable(value: object) -> object:
    """Replace an `autograd.Function`'s real context, which Dynamo never meets, by one it can trace."""
    return _Context(value) if isinstance(value, torch.autograd.function.FunctionCtx) else value


class _Context:
    def __init__(self, real: Any) -> None:
        vars(self).update(vars(real))
        self.needs_input_grad = real.needs_input_grad
        try:
            self.saved_tensors = real.saved_tensors
        except RuntimeError:  # already unpacked, under activation checkpointing
            self.saved_tensors = ()

    def save_for_backward(self, *_: object) -> None:
        pass

    mark_dirty = mark_non_differentiable = set_materialize_grads = save_for_backward


class CompilingFlag:
    """Makes `torch.compiler.is_compiling()` and its aliases true for really running code.

    Code that stays off the compiled path then stays off ours. The functions' code is swapped,
    rather than the module's attributes, to reach callers that imported them by name.
    """

    def __init__(self) -> None:
        functions = (
            torch.compiler.is_compiling,
            torch.compiler.is_dynamo_compiling,
            torch._dynamo.is_compiling,
            torch._utils.is_compiling,
        )
        self._codes = [(fn, fn.__code__, _returning_true(len(fn.__code__.co_freevars))) for fn in functions]
        self._raised = False

    def set(self, raised: bool) -> None:
        if raised != self._raised:
            self._raised = raised
            for function, real, pretending in self._codes:
                function.__code__ = pretending if raised else real


@functools.cache
def _returning_true(cells: int) -> types.CodeType:
    """Return code that returns true and has this many free variables, as swapping a function's code requires."""
    names = ", ".join(f"cell{index}" for index in range(cells))
    module = compile(f"lambda {names}: lambda: True if [{names}] else True", __file__, "eval")
    code: types.CodeType = eval(module)(*range(cells)).__code__
    return code
