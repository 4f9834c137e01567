"""Reads the call stack when Dynamo is offered a frame, and tells how the compiled call around it ends."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch._dynamo import convert_frame, eval_frame

from .own_code import never_a_frame

CALLBACK_CODE = convert_frame.CatchErrorsWrapper.__call__.__code__
_HOOK_MODULES = ("._torch.observer", "._torch.call_stack")


@dataclass(frozen=True)
class Stack:
    """Holds the running frames, outermost first. They hold the program's tensors, so a stack must not be kept."""

    outside: tuple[FrameType, ...]
    inside: tuple[FrameType, ...]
    """These are the frames inside the outermost compiled call."""
    call: FrameType | None
    """This is torch's frame for that call."""


def callback_frame() -> FrameType:
    """Return the frame in which Dynamo is deciding about one of the program's."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not CALLBACK_CODE:
        frame = frame.f_back
    if frame is None:
        raise LookupError("Dynamo's callback is not running")
    return frame


def caller_of_hook() -> FrameType:
    """Return torch's frame above the running hook. With the plugin under `run`, two copies of a hook are stacked."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).endswith(_HOOK_MODULES):
        frame = frame.f_back
    return frame


def stack_above(innermost: FrameType) -> Stack:
    frames: list[FrameType] = []
    frame = innermost.f_back
    while frame:
        frames.append(frame)
        frame = frame.f_back
    frames.reverse()
    # `torch.compiler.disable` has a wrapper there too, and torch puts it around much that is not compiled.
    start = next((at for at, frame in enumerate(frames) if _is_compile_wrapper(frame)), None)
    if start is None:
        return Stack(tuple(frames), (), None)
    return Stack(tuple(frames[:start]), tuple(frames[start + 1 :]), frames[start])


def _is_compile_wrapper(frame: FrameType) -> bool:
    return frame.f_globals is vars(eval_frame) and "saved_dynamic_layer_stack_depth" in frame.f_code.co_varnames


class CallEndings:
    """Detects whether a compiled call returns or raises, by hooking a function that torch calls in `finally`.

    The hook is there only while a call is awaited, so other calls pay nothing.
    """

    def __init__(self) -> None:
        self._actions: dict[int, list[Callable[[], None]]] = {}
        self._lock = threading.Lock()
        self._original = eval_frame.set_skip_guard_eval_unsafe

    def when_it_returns(self, call: FrameType, action: Callable[[], None]) -> None:
        """Run the action when the compiled call returns, and drop it if the call raises."""
        with self._lock:
            if not self._actions:
                self._original = eval_frame.set_skip_guard_eval_unsafe
                eval_frame.set_skip_guard_eval_unsafe = self._on_leaving
            self._actions.setdefault(id(call), []).append(action)

    @never_a_frame
    def _on_leaving(self, value: bool) -> Any:
        call = caller_of_hook()
        if id(call) in self._actions:
            with self._lock:
                actions = self._actions.pop(id(call))
                if not self._actions:
                    eval_frame.set_skip_guard_eval_unsafe = self._original
            # An exception that the caller is merely handling has not passed through this frame.
            passing = sys.exc_info()[2]
            if passing is None or passing.tb_frame is not call:
                for action in actions:
                    action()
        return self._original(value)
