"""A Triton kernel, which torch captures by itself on a GPU. Needs triton.

compilecheck trace examples/triton_square.py:fn --device cuda
TRITON_INTERPRET=1 compilecheck trace examples/triton_square.py:fn
"""

import torch
import triton
import triton.language as tl


@triton.jit
def square_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets, mask=offsets < n)
    tl.store(y_ptr + offsets, x * x, mask=offsets < n)


def fn(x):
    x = x.relu().contiguous()
    y = torch.empty_like(x)
    square_kernel[(triton.cdiv(x.numel(), 128),)](x, y, x.numel(), BLOCK=128)
    return y


def example_inputs():
    return (torch.randn(300),)
