"""A FlyDSL kernel, built on first use and built beforehand. Needs flydsl, ROCm's linker and a HIP runtime.

It has been run only against a stand-in for the runtime, which counts launches and computes nothing.
"""

import flydsl.compiler as flyc
import flydsl.expr as fx
import torch

from compilecheck import Stream, jit_op, like

THREADS = 128
DEVICE = "cuda" if torch.version.hip else "cpu"


@flyc.kernel
def multiply(x: fx.Tensor, out: fx.Tensor, factor: fx.Constexpr[int]):
    index = fx.block_idx.x * THREADS + fx.thread_idx.x
    out[index] = x[index] * factor


@flyc.jit
def launch(x: fx.Tensor, out: fx.Tensor, blocks: fx.Int32, factor: fx.Constexpr[int], stream: fx.Stream):
    multiply(x, out, factor).launch(grid=(blocks, 1, 1), block=(THREADS, 1, 1), stream=stream)


def arguments(x, out, factor, stream):
    if x.numel() % THREADS:
        raise ValueError(f"the number of elements must be a multiple of {THREADS}")
    return x.view(-1), out.view(-1), x.numel() // THREADS, factor, fx.Stream(stream)


def build(x, out, factor, stream):
    return flyc.compile(launch, *arguments(x, out, factor, stream))


@jit_op("examples::fly_scale", build=build, specialize="dtype", outputs={"out": like("x")}, contiguous=True)
def scale(kernel, x: torch.Tensor, out: torch.Tensor, factor: int, stream: Stream):
    kernel(*arguments(x, out, factor, stream))


doubling = build(torch.zeros(THREADS, device=DEVICE), torch.zeros(THREADS, device=DEVICE), factor=2, stream=0)


@jit_op("examples::fly_double", kernel=doubling, outputs={"out": like("x")}, contiguous=True)
def double(kernel, x: torch.Tensor, out: torch.Tensor, stream: Stream):
    if x.dtype is not torch.float32:
        raise TypeError("this kernel was built for float32")
    kernel(*arguments(x, out, 2, stream))


def fn(x):
    return double(scale(x.sin(), 3)) + 1


def reference(x):
    return x.sin() * 6 + 1


def example_inputs():
    return (torch.randn(4, THREADS, device=DEVICE),)
