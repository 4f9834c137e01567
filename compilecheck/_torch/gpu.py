"""Waits for the GPU, keeps a CUDA stream busy, and reads CUDA's state."""

import torch

_CYCLES_PER_SECOND = 2e9
"""This is about the fastest GPU clock there is. A slower one only waits longer."""


def hold_up_stream(seconds: float) -> None:
    torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def gpu_works() -> bool:
    try:
        synchronize()
    except RuntimeError:
        return False
    return True


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def is_lost_in_this_fork() -> bool:
    """Return whether there is a GPU that the parent has asked about. Dynamo would fail to start CUDA here."""
    return bool(torch.cuda._is_in_bad_fork() and torch.cuda.is_available())
