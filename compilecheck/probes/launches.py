"""Tells from the events of a profile function when a tensor's memory leaves torch."""

import sys
from types import FrameType
from typing import Any

GIVE_MEMORY_AWAY = frozenset(("data_ptr", "numpy", "_to_dlpack", "__array__", "__dlpack__", "__cuda_array_interface__"))
KNOW_NO_TENSORS = frozenset(("torch", "numpy", "None", *sys.stdlib_module_names))
_TRITON_LAUNCHERS = ("triton.runtime.jit", "triton.runtime.interpreter")


def launching_frame(frame: FrameType, event: str, value: Any) -> FrameType | None:
    """Return the frame that launches Triton or native code in this event, if one does."""
    if event == "c_call":
        package = str(value.__module__).partition(".")[0]
        is_foreign = package not in KNOW_NO_TENSORS and not package.startswith("_")
        return frame if is_foreign or value.__name__ in GIVE_MEMORY_AWAY else None
    if event == "call":
        name = frame.f_code.co_name
        if name in ("run", "__call__") and frame.f_globals.get("__name__") in _TRITON_LAUNCHERS:
            return frame
        return frame.f_back if name in GIVE_MEMORY_AWAY else None
    return None


def is_tritons_runtime(frame: FrameType) -> bool:
    """Return whether the frame is a part of a launch, such as the interpreter's copying of the arguments."""
    return str(frame.f_globals.get("__name__")).startswith("triton.runtime.")
