"""A kernel library for the tests to survey. They copy it into a project of its own."""

import ctypes
import os
import time

import numpy as np
import torch


def raw(tensor):
    memory = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
    return np.frombuffer(memory, np.float32).reshape(tuple(tensor.shape))


def double(x):
    x = x.contiguous()
    out = torch.empty_like(x)
    raw(out)[...] = raw(x) * 2
    return out


def careless(x):
    out = torch.empty(x.shape)
    raw(out)[...] = raw(x) + 1
    return out


def noisy(x):
    x, noise = x.contiguous(), torch.rand(x.shape)
    out = torch.empty_like(x)
    raw(out)[...] = raw(x) + raw(noise)
    return out


def unused(x):
    return torch.from_numpy(raw(x.contiguous()) - 1)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        x, ctx.gain = x.contiguous(), gain
        return torch.from_numpy(raw(x) * np.float32(gain))

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous()
        return torch.from_numpy(raw(grad) * np.float32(ctx.gain)), None


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.gain = torch.nn.Linear(8, 8), 3.0

    def forward(self, x):
        return Scale.apply(self.inner(x), self.gain)


library = torch.library.Library("widgets", "DEF")
library.define("bump(Tensor x) -> Tensor")
library.define("version() -> int")
library.impl("version", lambda: 1, "CompositeExplicitAutograd")
library.impl("bump", lambda x: x.add_(1) * 2, "CPU")
torch.library.register_fake("widgets::bump", lambda x: torch.empty_like(x), lib=library)


@torch.library.custom_op("widgets::negate", mutates_args=())
def negate(x: torch.Tensor) -> torch.Tensor:
    return -x


negate.register_fake(lambda x: torch.empty_like(x))


def with_handle(x, handle):
    x = x.contiguous()
    return torch.from_numpy(raw(x) + np.float32(handle.value))


def fragile(x):
    """It works while it is recorded, and fails in the checker's processes as $FRAGILE says."""
    if "COMPILECHECK_SURVEY" not in os.environ:
        {"crash": os.abort, "hang": lambda: time.sleep(600)}[os.environ["FRAGILE"]]()
    return torch.from_numpy(raw(x.contiguous()) * 3)


def switching(x, mode="safe"):
    """It has a careless path for one mode, and another kernel for large tensors."""
    if x.numel() > 5000:
        return careless(x)
    return by_mode(x, mode)


def by_mode(x, mode):
    return torch.from_numpy(raw(x if mode == "fast" else x.contiguous()) * 2)


def own_dropout(x):
    return torch.from_numpy(raw(x.contiguous()) * (np.random.default_rng().random(x.shape) < 0.5))


def by_process(x):
    return torch.from_numpy(raw(x.contiguous()) + np.float32(os.getpid()))
