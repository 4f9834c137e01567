"""Imports the modules that every target needs, once, before the worker forks."""

import importlib
import inspect
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from unittest import mock

import torch

_TRACING = ("torch._dynamo", "torch.export._trace")
"""Dynamo imports the others during its first trace, which each fork would otherwise repeat."""
_BY_BACKEND = {
    "aot_eager": ("torch._functorch._aot_autograd.autograd_cache", "torch._inductor.codecache"),
    "inductor": ("torch._inductor.compile_fx",),
}


def preload(backends: Sequence[str]) -> None:
    modules = [*_TRACING, *["torch.distributed.tensor.experimental"] * torch.distributed.is_available()]
    modules += (name for backend in backends for name in _BY_BACKEND.get(backend, ()))
    if not _has_accelerator():  # Triton reads this as it loads, and Dynamo loads it
        os.environ.setdefault("TRITON_INTERPRET", "1")
    with _without_starting_cuda():
        for module in modules:
            importlib.import_module(module)
        torch.compiler.list_backends()  # Dynamo otherwise searches for them in each fork
    # Registering a fake asks `inspect` for a frame's module, and the first such question lists every module's file.
    inspect.getmodule(preload.__code__)


def prepare_inductor() -> None:
    """Do the work that inductor does once in each process. It takes longer than compiling a small graph."""
    from torch._inductor.codecache import torch_key
    from torch._inductor.fx_passes import joint_graph, post_grad

    torch_key()
    importlib.import_module("sympy.tensor.tensor")
    if not _has_accelerator():  # making the patterns would start it
        joint_graph.lazy_init(*[torch.device("cpu")] * bool(inspect.signature(joint_graph.lazy_init).parameters))
        post_grad.lazy_init()


def _has_accelerator() -> bool:
    with _without_starting_cuda():
        return bool(torch.cuda.is_available() or torch.version.xpu)


def _without_starting_cuda() -> AbstractContextManager[object]:
    """Asking the CUDA runtime whether there is a GPU initialises it, and it does not survive a fork."""
    return mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1")


def can_fork() -> bool:
    return not torch.cuda.is_initialized()
