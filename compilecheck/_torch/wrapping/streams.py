"""Reads the current stream and device at a launch, without making a Python object for them."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch


def stream_reader(device: Any) -> Callable[[], int]:
    """Return a function that gives the handle of the device's current stream: 0 where there are no streams."""
    if raw := getattr(torch._C, f"_{device.type}_getCurrentRawStream", None):
        return functools.partial(raw, device.index)
    if device.type == "cuda":
        return lambda: int(torch.cuda.current_stream(device).cuda_stream)
    return int


def current_device_reader(device: Any) -> Callable[[], int] | None:
    """Return a function that gives the current device, or `None` if no other of this type could be current."""
    module: Any = getattr(torch, device.type, None)
    if device.index is None or not hasattr(module, "device") or module.device_count() < 2:
        return None
    reader: Callable[[], int] = getattr(torch._C, f"_{device.type}_getDevice", None) or module.current_device
    return reader


def made_current(device: Any) -> contextlib.AbstractContextManager[object]:
    switch = getattr(getattr(torch, device.type, None), "device", None)
    manager: contextlib.AbstractContextManager[object] = switch(device) if switch else contextlib.nullcontext()
    return manager


def is_capturing(device: Any) -> bool:
    ask = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return bool(ask and ask())
