"""Triton kernels behind ops, with and without faults that only a GPU has."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .kit import fresh, op, with_backward

TILE = 16


@triton.jit
def _triple(source, out, count, offset, MASKED: tl.constexpr, TILE: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    values = tl.load(source + at, mask=at < count) * 3
    tl.store(out + at + offset, values, mask=at < (count if MASKED else count + TILE))


@triton.jit
def _add_up(source, out, count, TILE: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    tl.atomic_add(out, tl.sum(tl.load(source + at, mask=at < count, other=0)))


def _launch(x, out, *, masked=True, whole_tiles=False, offset=0):
    tiles = x.numel() // TILE if whole_tiles else triton.cdiv(x.numel(), TILE)
    _triple[(tiles,)](x, out, x.numel(), offset, masked, TILE)
    return out


@op()
def right(x: Tensor) -> Tensor:
    return _launch(x.contiguous(), fresh(x))


@op(lambda x: x.new_empty(()))
def atomic(x: Tensor) -> Tensor:
    out = x.new_zeros(())
    _add_up[(triton.cdiv(x.numel(), TILE),)](x.contiguous(), out, x.numel(), TILE)
    return out


@op()
def joins_its_own_stream(x: Tensor) -> Tensor:
    x, out, current, own = x.contiguous(), fresh(x), torch.cuda.current_stream(), torch.cuda.Stream()
    own.wait_stream(current)
    with torch.cuda.stream(own):
        _launch(x, out)
    current.wait_stream(own)
    return out


@op()
def waits(x: Tensor) -> Tensor:
    return x.contiguous() / x.abs().max().item()


@op()
def unmasked(x: Tensor) -> Tensor:
    return _launch(x.contiguous(), fresh(x), masked=False)


@op()
def skips_the_tail(x: Tensor) -> Tensor:
    return _launch(x.contiguous(), fresh(x), whole_tiles=True)


@op()
def ignores_strides(x: Tensor) -> Tensor:
    return _launch(x, fresh(x))


@op()
def on_the_default_stream(x: Tensor) -> Tensor:
    x, out = x.contiguous(), fresh(x)
    with torch.cuda.stream(torch.cuda.default_stream()):
        return _launch(x, out)


@op()
def faults_on_one_shape(x: Tensor) -> Tensor:
    return _launch(x.contiguous(), fresh(x), whole_tiles=True, offset=2**40 * (x.shape == (4, 17)))


@triton.jit
def _square(source, out, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)
    matrix = tl.load(source + at)
    tl.store(out + at, tl.dot(matrix, matrix))


@op()
def squared_in_tf32(x: Tensor) -> Tensor:
    assert (x.shape, x.dtype) == ((32, 32), torch.float32)
    _square[(1,)](x.contiguous(), out := fresh(x), 32)
    return out


@op()
def squared_with_half_a_gradient(x: Tensor) -> Tensor:
    assert (x.shape, x.dtype) == ((32, 32), torch.float32)
    _square[(1,)](x.contiguous(), out := fresh(x), 32)
    return out


with_backward(squared_in_tf32, lambda grad, x: grad @ x.T + x.T @ grad)
with_backward(squared_with_half_a_gradient, lambda grad, x: grad @ x.T)
