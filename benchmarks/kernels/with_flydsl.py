import flydsl.compiler as flyc
import flydsl.expr as fx
import torch
from common import THREADS


@flyc.kernel
def kernel(x: fx.Tensor, y: fx.Tensor):
    index = fx.block_idx.x * THREADS + fx.thread_idx.x
    y[index] = x[index] + x[index]


@flyc.jit
def launch(x: fx.Tensor, y: fx.Tensor, blocks: fx.Int32):
    kernel(x, y).launch(grid=(blocks, 1, 1), block=(THREADS, 1, 1))


def twice(x):
    y = torch.zeros_like(x)
    launch(x, y, x.numel() // THREADS)
    return y


def fn(x):
    return twice(x.sin()).relu()
