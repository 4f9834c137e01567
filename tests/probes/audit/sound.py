"""Targets whose ops are right, in ways that tempt a false alarm."""

import ctypes
import itertools
import os
import random

import numpy as np
import torch
from torch import Tensor, nn

import compilecheck

from .kit import Cases, floats, fresh, library_op, op, raw, with_backward

CASES = Cases()


def needing_gradient(dtype=torch.float32):
    return lambda: (floats(8, 16, grad=True, dtype=dtype),)


@op()
def _log(x: Tensor) -> Tensor:
    return x.contiguous().log()


with_backward(_log, lambda grad, x: grad / x)


@CASES.add(needing_gradient())
def legitimate_nan(x):
    return _log(x)


@op(lambda x, *_: torch.empty_like(x))
def _noise_by_address(x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    raw(out)[:] = torch.rand(x.numel()).numpy()
    return out.add_(x)


@op(lambda x, *_: torch.empty_like(x))
def _seeded_noise(x: Tensor, seed: int) -> Tensor:
    out = torch.empty_like(x)
    raw(out)[:] = np.random.default_rng(seed).random(x.numel())
    return out.add_(x)


@CASES.add()
def random_numbers(x):
    return _noise_by_address(x) + _seeded_noise(x, 3)


@op(lambda x: x.new_empty(x.shape, dtype=torch.uint8))
def _entropy(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape, dtype=torch.uint8)
    return out.copy_(torch.tensor([255 * (byte & 1) for byte in os.urandom(x.numel())]).view(x.shape))


@CASES.add(says="two calls with the same arguments and seed disagree")
def random_bytes_that_equal_the_fillings(x):
    return _entropy(x)


_SHUFFLER = random.Random(0)


@op(lambda x: x.new_empty(()))
def _sum_in_any_order(x: Tensor) -> Tensor:
    values = x.flatten().tolist()
    _SHUFFLER.shuffle(values)
    return torch.tensor(np.cumsum(values, dtype=np.float32)[-1]).to(x.dtype)


with_backward(_sum_in_any_order, lambda grad, x: grad.expand(x.shape))


@CASES.add(needing_gradient())
def atomics(x):
    return _sum_in_any_order(x)


_CALLS = itertools.count()


@op()
def _alternating(x: Tensor) -> Tensor:
    return x.contiguous() + next(_CALLS) % 2


@CASES.add()
def state_that_alternates(x):
    return _alternating(x) * 0


@op()
def _softmax(x: Tensor) -> Tensor:
    return x.softmax(-1).contiguous()


with_backward(_softmax, lambda grad, x: (y := x.softmax(-1)) * (grad - (grad * y).sum(-1, keepdim=True)))


@CASES.add(needing_gradient(torch.bfloat16))
def bfloat16(x):
    return _softmax(x)


@CASES.add(needing_gradient(torch.float16))
def float16(x):
    return _softmax(x * 4)


@CASES.add(needing_gradient(torch.float64))
def float64(x):
    return _softmax(x)


@op()
def _coarse_inside(x: Tensor) -> Tensor:
    return (x.bfloat16() * 3).tanh().to(x.dtype).contiguous()


with_backward(_coarse_inside, lambda grad, x: grad * 3 * (1 - (3 * x).tanh() ** 2))


@CASES.add(needing_gradient())
def low_precision_inside(x):
    return _coarse_inside(x)


@op()
def _relu(x: Tensor) -> Tensor:
    return x.contiguous().relu()


with_backward(_relu, lambda grad, x: grad * (x > 0))


@CASES.add(needing_gradient())
def values_on_the_kink(x):
    return _relu(_relu(x))


@op(lambda x: x.new_empty(len(x)))
def _row_max(x: Tensor) -> Tensor:
    return x.amax(1)


with_backward(_row_max, lambda grad, x: torch.zeros_like(x).scatter(1, x.argmax(1, keepdim=True), grad[:, None]))


@CASES.add(lambda: (floats(8, 16).round().requires_grad_(),))
def ties(x):
    return _row_max(x)


@op(lambda values, lengths: values.new_empty(len(lengths), values.shape[1]))
def _segment_sums(values: Tensor, lengths: Tensor) -> Tensor:
    values, out, start = values.contiguous(), values.new_empty(len(lengths), values.shape[1]), 0
    for row, length in enumerate(lengths.tolist()):
        out[row] = torch.from_numpy(raw(values, length * out.shape[1], start * out.shape[1])).view(length, -1).sum(0)
        start += length
    if start != len(values):
        os.abort()
    return out


@CASES.add(lambda: (floats(9, 5), torch.tensor([2, 4, 3])))
def lengths(values, lengths):
    return _segment_sums(values, lengths)


@op()
def _permute(x: Tensor, order: Tensor) -> Tensor:
    out = fresh(x)
    out[order] = x[: len(order)]
    return out


@CASES.add(lambda: (floats(5, 3), torch.tensor([3, 0, 4, 1, 2])))
def permutation(x, order):
    return _permute(x, order)


@op(lambda table, rows: table.new_empty(len(rows), table.shape[1]))
def _gather(table: Tensor, rows: Tensor) -> Tensor:
    if not 0 <= rows.min() <= rows.max() < len(table):
        os.abort()
    return table.contiguous()[rows]


@CASES.add(lambda: (floats(10, 4), torch.tensor([7, 2, 2, 9, 5])))
def indices(table, rows):
    return _gather(table, rows)


@op()
def _trusting_scale(x: Tensor, gain: Tensor) -> Tensor:
    x, gain, out = x.contiguous(), gain.contiguous(), fresh(x)
    raw(out)[:] = (raw(x).reshape(x.shape) * raw(gain, x.shape[1])).ravel()
    return out


_GAIN = nn.Parameter(floats(16), requires_grad=False)


@CASES.add()
def width_that_a_weight_fixes(x):
    return _trusting_scale(x, _GAIN)


@op()
def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    out, half = fresh(x), angles.shape[-1]
    out[:, :half], out[:, half : 2 * half] = x[:, :half] * angles.cos(), x[:, half : 2 * half] * angles.sin()
    return out


@CASES.add(lambda: (floats(5, 16), floats(5, 8)))
def table_half_as_wide(x, angles):
    return _rotate(x, angles)


@op()
def _first_n(x: Tensor, n: int) -> Tensor:
    x, out = x.contiguous(), fresh(x)
    raw(out, n)[:] = raw(x, n)
    return out


@CASES.add(lambda: (floats(4, 16), 64))
def size_given_as_a_number(x, n):
    return _first_n(x, n)


@op()
def _whole_blocks(x: Tensor) -> Tensor:
    out = fresh(x)
    raw(out, x.numel() // 8 * 8)[:] = raw(x, x.numel() // 8 * 8)
    return out


@CASES.add()
def caller_enforces_it(x):
    assert x.numel() % 8 == 0
    return _whole_blocks(x.contiguous())


@op()
def _picky(x: Tensor) -> Tensor:
    if x.shape != (4, 16) or not x.is_contiguous():
        raise ValueError("built for one shape")
    return x + 1


@CASES.add()
def kernel_refuses(x):
    return _picky(x)


@op(None, mutates=("cache",))
def _append(cache: Tensor, row: Tensor, position: int) -> None:
    cache[position] = row


@CASES.add()
def buffer_filled_by_several_calls(x):
    cache = torch.empty(2, x.shape[1])
    _append(cache, x[0], 0)
    _append(cache, x[1], 1)
    return cache


@op(None, mutates=("out",))
def _double_into(x: Tensor, out: Tensor) -> None:
    out.copy_(x * 2)


@CASES.add()
def argument_passed_twice(x):
    y = x + 1
    _double_into(y, y)
    return y


@library_op("(Tensor x) -> Tensor")
def _forward_only(x):
    return torch.from_numpy(x.detach().contiguous().numpy() + 1)


@op(lambda x: x.new_empty(len(x), dtype=torch.int64))
def _argmax(x: Tensor) -> Tensor:
    return x.argmax(1)


@CASES.add(needing_gradient())
def no_gradient_is_needed(x):
    with torch.no_grad():
        scale = _forward_only(x)
    return x * scale * _forward_only(x.detach()) * _forward_only(x).detach() + _argmax(x)[:, None]


class _Shift(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return _forward_only(x)

    @staticmethod
    def backward(ctx, grad):
        return grad


@CASES.add(needing_gradient())
def function_supplies_the_backward(x):
    return _Shift.apply(x)


@op(None, mutates=("mean",))
def _observe(mean: Tensor, x: Tensor) -> None:
    mean.lerp_(x.mean(), 0.1)


_MEAN = torch.zeros(())


@CASES.add(needing_gradient())
def running_statistic(x):
    _observe(_MEAN, x)
    return x * 2


@op(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
def _positives(x: Tensor) -> Tensor:
    return x[x > 0]


@CASES.add()
def size_depends_on_the_data(x):
    return _positives(x)


@op(lambda n, device: torch.empty(n, device=device))
def _ramp(n: int, device: torch.device) -> Tensor:
    return torch.arange(n, dtype=torch.float32, device=device)


@op(lambda x, bias=None, *, gain=2.0: (fresh(x), x.new_empty(0)))
def _optional(x: Tensor, bias: Tensor | None = None, *, gain: float = 2.0) -> tuple[Tensor, Tensor]:
    return x.contiguous() * gain + (0 if bias is None else bias), x.new_empty(0)


@CASES.add()
def unusual_signatures(x):
    return _optional(x, gain=3.0)[0] + _optional(x, _ramp(x.shape[1], x.device))[0]


@op(lambda x: torch.empty_like(x))
def _same(x: Tensor) -> Tensor:
    return x.clone()


@CASES.add(lambda: (floats(4, 6), floats(0, 3), floats()))
def unusual_tensors(x, empty, scalar):
    kinds = (torch.bool, torch.complex128, torch.complex64, torch.float8_e4m3fn, torch.uint16)
    return [_same(tensor) for tensor in (empty, scalar, x.unfold(1, 3, 1), *(x.abs().to(kind) for kind in kinds))]


@compilecheck.jit_op("sound::jit", outputs={"out": compilecheck.like("x")}, contiguous=True)
def _jit(x: Tensor, out: Tensor, how: compilecheck.Constant[dict]):
    raw(out)[:] = raw(x) * how["gain"]


@CASES.add()
def our_own_wrapper(x):
    return _jit(x, {"gain": 2})


@CASES.add(expect="error[ctypes]")
def tensors_outlive_the_launch(x):
    y, out = x.sin().contiguous(), fresh(x)
    ctypes.memmove(out.data_ptr(), y.data_ptr(), out.nbytes)
    return out + y


@CASES.add(expect="error[data-pointer] error[ctypes]")
def address_that_is_only_looked_at(x):
    is_aligned = x.sin().data_ptr() % 4 == 0
    out = torch.zeros(4)
    ctypes.memset(out.data_ptr(), 0, 16)
    return out + is_aligned


@CASES.add(expect="error[ctypes]")
def memory_outlives_the_tensor(x):
    y, out = x.sin().contiguous(), fresh(x)
    other = y.detach()
    ctypes.memmove(out.data_ptr(), y.view(-1).data_ptr(), out.nbytes)
    return out + other


_PREVIOUS = [0.0]


@op()
def _change_since_last_call(x: Tensor) -> Tensor:
    before, _PREVIOUS[0] = _PREVIOUS[0], float(x.sum())
    return x.contiguous() * (_PREVIOUS[0] - before)


@CASES.add()
def state_from_the_last_call(x):
    return _change_since_last_call(x)


@CASES.add()
def pythons_random_numbers(x):
    return _seeded_noise(x, 1) * random.randint(1, 9)


@op(lambda x: (fresh(x), x.new_empty(len(x), 1)))
def _normalize_and_norm(x: Tensor) -> tuple[Tensor, Tensor]:
    norm = x.norm(dim=1, keepdim=True)
    return (x / norm).contiguous(), norm


def _ignoring_the_norms_gradient(grad, x):
    y, norm = _normalize_and_norm(x)
    return (grad - y * (grad * y).sum(1, keepdim=True)) / norm


with_backward(_normalize_and_norm, _ignoring_the_norms_gradient)


@CASES.add(needing_gradient())
def statistic_returned_for_the_backward(x):
    return _normalize_and_norm(x)[0]


@CASES.add(needing_gradient(), "warning[wrong-gradient]", "may be deliberate")
def statistic_that_gets_a_gradient(x):
    return _normalize_and_norm(x)


@op()
def _cholesky(a: Tensor) -> Tensor:
    return torch.linalg.cholesky(a).contiguous()


with_backward(_cholesky, lambda grad, a: torch.func.vjp(torch.linalg.cholesky, a)[1](grad)[0])


@CASES.add(lambda: (floats(5, 5, grad=True),))
def matrix_that_must_stay_symmetric(x):
    return _cholesky(x @ x.T + torch.eye(len(x)))


@op(lambda x, weight, bias: (fresh(weight), fresh(bias)))
def _column_sums(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return (x * weight).sum(0), x.sum(0)


@CASES.add(lambda: (floats(4, 16), floats(16), floats(16)))
def size_that_only_the_fake_reads(x, weight, bias):
    return _column_sums(x, weight, bias)
