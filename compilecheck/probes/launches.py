"""Tells from the events of a profile function when a tensor's memory leaves torch."""

import sys
import traceback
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


def is_part_of_a_triton_launch(frame: FrameType) -> bool:
    """Return whether it is Triton's runtime or was called by that, as heuristics and its generated binder are."""
    modules = (str(caller.f_globals.get("__name__")) for caller, _ in traceback.walk_stack(frame))
    return any(module.startswith("triton.runtime.") for module in modules)
