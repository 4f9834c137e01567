"""A FlyDSL kernel that is compiled inside the traced call. Needs flydsl and ROCm's linker.

Without an AMD GPU, COMPILE_ONLY=1 builds the kernel and launches nothing.
"""

import flydsl.compiler as flyc
import flydsl.expr as fx
import torch

THREADS = 128


@flyc.kernel
def add_kernel(left: fx.Tensor, right: fx.Tensor, out: fx.Tensor):
    index = fx.block_idx.x * THREADS + fx.thread_idx.x
    out[index] = left[index] + right[index]


@flyc.jit
def launch_add(left: fx.Tensor, right: fx.Tensor, out: fx.Tensor, blocks: fx.Int32):
    add_kernel(left, right, out).launch(grid=(blocks, 1, 1), block=(THREADS, 1, 1))


def add(left, right):
    out = torch.zeros_like(left)
    launch_add(left, right, out, left.numel() // THREADS)
    return out


def broken(x, y):
    return add(x, y).relu()


def example_inputs():
    return torch.randn(512), torch.randn(512)
