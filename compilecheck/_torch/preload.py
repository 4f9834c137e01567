"""Imports the modules that every target needs, once, before the worker forks."""

import importlib
import os
from collections.abc import Sequence
from unittest import mock

import torch

_TRACING = ("torch._dynamo", "torch.export._trace")
"""Dynamo imports the others during its first trace, which each fork would otherwise repeat."""
_BY_BACKEND = {
    "aot_eager": ("torch._functorch._aot_autograd.autograd_cache", "torch._inductor.codecache"),
    "inductor": ("torch._inductor.compile_fx",),
}


def preload(backends: Sequence[str]) -> None:
    distributed = ["torch.distributed.tensor.experimental"] * torch.distributed.is_available()
    # Asking the CUDA runtime whether there is a GPU initialises it, and it does not survive a fork.
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        for module in (
            *_TRACING,
            *distributed,
            *(name for backend in backends for name in _BY_BACKEND.get(backend, ())),
        ):
            importlib.import_module(module)


def can_fork() -> bool:
    return not torch.cuda.is_initialized()
