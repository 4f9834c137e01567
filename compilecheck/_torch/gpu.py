"""Waits for the GPU, and keeps a CUDA stream busy."""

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
