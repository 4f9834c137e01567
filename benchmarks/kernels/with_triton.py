import torch
import triton
import triton.language as tl
from common import THREADS


@triton.jit
def kernel(x, y, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + offsets, 2 * tl.load(x + offsets, mask=offsets < n), mask=offsets < n)


def twice(x):
    y = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), THREADS),)](x, y, x.numel(), BLOCK=THREADS)
    return y


def fn(x):
    return twice(x.sin()).relu()
