"""Targets whose ops have one planted fault each."""

import ctypes

import numpy as np
import torch
from torch import Tensor

from .kit import Cases, floats, fresh, library_op, op, raw, with_backward

CASES = Cases()
MUTATION, ALIAS, FAKE = "error[undeclared-mutation]", "error[undeclared-alias]", "error[fake-mismatch]"
STRIDES, UNWRITTEN = "error[assumes-contiguous]", "error[uninitialized-output]"
OVERRUN, GRADIENT = "error[out-of-bounds-write]", "error[wrong-gradient]"


def needing_gradient():
    return (floats(4, 8, grad=True),)


@op(mutates=("total",))
def _accumulate(x: Tensor, scratch: Tensor, total: Tensor) -> Tensor:
    if scratch.is_contiguous() and scratch.shape == x.shape:
        raw(scratch)[:] = x.flatten().numpy()
    total.add_(x.sum())
    return x.contiguous() * 2


@CASES.add(expect=MUTATION, says='mutates_args=("scratch", "total")')
def raw_write_to_a_temporary(x):
    return _accumulate(x, torch.zeros(x.shape), torch.zeros(()))


@library_op("(Tensor x, Tensor[] states) -> Tensor")
def _step(x, states):
    states[1].add_(1)
    return x.contiguous() + 1


@CASES.add(expect=MUTATION, says="`states[1]` should be the same")
def write_to_a_list(x):
    return _step(x, [x * 2, x * 3])


@op()
def _track(x: Tensor, peak: Tensor) -> Tensor:
    raw(peak)[0] = float(x.abs().max())
    return x.contiguous() / peak


@CASES.add(lambda: (torch.tensor([1.5, -3.5]), torch.tensor([3.5])), MUTATION, "With other values")
def buffer_that_holds_the_answer(x, peak):
    return _track(x, peak + 0 * x[:1]) if x.shape[0] > 2 else _track(x * x.abs().clamp(max=3.5) / 3.5, peak)


@op()
def _centre(x: Tensor, mean: Tensor, update: bool) -> Tensor:
    if update:
        mean.lerp_(x.mean(), 0.1)
    return x.contiguous() - mean


@CASES.add(lambda: (floats(4, 16), False), MUTATION, "With `training=True`")
def write_behind_the_targets_flag(x, training):
    return _centre(x, torch.zeros(()), training)


@CASES.add(expect="warning[undeclared-mutation]", says="with `update=True`")
def write_behind_the_ops_flag(x):
    return _centre(x, torch.zeros(()), False)


@op()
def _clearing(x: Tensor, workspace: Tensor) -> Tensor:
    workspace.zero_()
    return x.contiguous() + 1


@CASES.add(expect="warning[undeclared-mutation]", says="values of either sign")
def zeros_written_over_zeros(x):
    return _clearing(x, torch.zeros(3))


_BUFFERS = {}


@op()
def _pooled(x: Tensor) -> Tensor:
    return _BUFFERS.setdefault((x.shape, x.dtype), fresh(x)).copy_(x)


@CASES.add(expect=ALIAS, says="the same memory on each call")
def reused_output(x):
    return _pooled(x) + 1


@library_op("(Tensor x) -> (Tensor, Tensor)", lambda x: (fresh(x), fresh(x)))
def _twins(x):
    return x.new_ones(2, *x.shape).unbind()


@CASES.add(expect=ALIAS, says="returns the memory of `output[0]`")
def outputs_in_one_buffer(x):
    return sum(_twins(x))


@op(lambda x: x.new_empty(x.shape[0], -(-x.shape[1] // 8) * 8))
def _pad(x: Tensor) -> Tensor:
    return torch.nn.functional.pad(x, (0, -x.shape[1] % 8)).contiguous() if x.shape[1] % 8 else x


@CASES.add(lambda: (floats(4, 13),), ALIAS, "f32[4,64]")
def input_returned_at_a_round_size(x):
    return _pad(x) + 1


@op()
def _sign_bits(x: Tensor) -> Tensor:
    return x.contiguous() > 0


@CASES.add(expect=FAKE, says="The fake gives torch.float32, and the kernel torch.bool")
def fake_with_another_dtype(x):
    return _sign_bits(x).sum()


@op(lambda x: torch.empty_like(x))
def _packed_double(x: Tensor) -> Tensor:
    return x.contiguous() * 2


@CASES.add(expect=FAKE, says="`x` transposed in memory")
def fake_that_keeps_the_layout(x):
    return _packed_double(x)


@op(lambda x: x.new_empty(x.shape[0], x.shape[1] // 2))
def _halve(x: Tensor) -> Tensor:
    return x[:, ::2].clone(memory_format=torch.contiguous_format)


@CASES.add(expect=FAKE, says="The fake gives [4, 8], and the kernel [4, 9]")
def fake_that_rounds_down(x):
    return _halve(x)


@op(lambda a, b: fresh(a))
def _product(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@CASES.add(lambda: (floats(8, 8), floats(8, 8)), "warning[fake-mismatch]", "f32[8,9]")
def fake_for_square_matrices(a, b):
    return _product(a, b)


@op()
def _row_by_row(x: Tensor) -> Tensor:
    torch._check(x.stride(1) == 1)
    out = fresh(x)
    raw(out)[:] = raw(x) * 2
    return out


@CASES.add(expect=STRIDES, says="the first columns of a wider tensor")
def row_stride_ignored(x):
    return _row_by_row(x)


@op(None, mutates=("x",))
def _negate_(x: Tensor) -> None:
    raw(x)[:] *= -1


@CASES.add(expect=STRIDES, says="`copy_` it back")
def strided_write_in_place(x):
    _negate_(x)


@op()
def _scaled(x: Tensor, gain: Tensor) -> Tensor:
    torch._check(x.shape[1] == len(gain))
    return x.contiguous() * torch.from_numpy(raw(gain))


@CASES.add(lambda: (floats(4, 16), floats(16)), STRIDES, "the strides of `gain`")
def second_argument_not_made_contiguous(x, gain):
    return _scaled(x, gain)


@CASES.add(expect=STRIDES, says="has strides (0,)")
def expanded_argument(x):
    return _scaled(x, x[0, 0].expand(x.shape[1]))


@op(lambda table, rows: table.new_empty(len(rows), table.shape[1]))
def _gather(table: Tensor, rows: Tensor) -> Tensor:
    return table.contiguous()[torch.from_numpy(raw(rows))]


@CASES.add(lambda: (floats(10, 4), torch.tensor([7, 2, 2, 9, 5])), STRIDES, "the strides of `rows`")
def strided_indices(table, rows):
    return _gather(table, rows)


@op(lambda x: x.new_empty(x.shape[0]))
def _row_sums(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape[0])
    raw(out)[:] += x.sum(1).numpy()
    return out


@CASES.add(expect=UNWRITTEN, says="`zeros` instead of `empty`")
def sum_that_starts_from_empty(x):
    return _row_sums(x)


@op(None, mutates=("out",))
def _blocks_into(x: Tensor, out: Tensor) -> None:
    whole = x.numel() // 8 * 8
    raw(out, whole)[:] = x.flatten().numpy()[:whole]


@CASES.add(lambda: (floats(8, 16),), UNWRITTEN, "1 of 153 elements")
def tail_of_an_out_parameter(x):
    out = fresh(x)
    _blocks_into(x, out)
    return out + 1


@op()
def _boxes(x: Tensor) -> Tensor:
    out = fresh(x)
    out[:, :4] = x[:, :4]
    return out


@CASES.add(lambda: (floats(6, 4),), "warning[uninitialized-output]", "meant for that size alone")
def kernel_for_one_width(x):
    return _boxes(x)


@op(lambda x: (fresh(x), x.new_empty((), dtype=torch.int64)))
def _compact(x: Tensor) -> tuple[Tensor, Tensor]:
    out, kept = fresh(x), x[x > 0]
    out[: len(kept)] = kept
    return out, torch.tensor(len(kept))


@CASES.add(lambda: (floats(16),), "warning[uninitialized-output]", "may be padding")
def padding_that_is_returned(x):
    return _compact(x)


@CASES.add(lambda: (floats(16),), "note[uninitialized-output]", "does not depend on them")
def padding_that_is_masked(x):
    values, count = _compact(x)
    return values.where(torch.arange(len(x)) < count, 0)


@op(lambda x: x.new_empty(()))
def _total(x: Tensor) -> Tensor:
    x = x.contiguous()
    return torch.tensor(raw(x, -(-x.numel() // 8) * 8).sum())


@CASES.add(expect="error[out-of-bounds-read]", says="reads outside its arguments")
def unmasked_load(x):
    return _total(x)


@op()
def _shifted(x: Tensor) -> Tensor:
    out = x.new_zeros(x.shape)
    raw(out, start=-(len(x) % 2))[:] = x.flatten().numpy()
    return out


@CASES.add(expect=OVERRUN, says="1 element before the start")
def write_before_the_start(x):
    return _shifted(x)


@op(None, mutates=("x",))
def _clear_tiles_(x: Tensor) -> None:
    torch._check(x.is_contiguous())
    raw(x, -(-x.numel() // 16) * 16)[:] = 0


@CASES.add(expect=OVERRUN, says="12 elements past the end")
def zeros_past_an_argument(x):
    y = x + 1
    _clear_tiles_(y)
    return y


@op(None, mutates=("out",))
def _sine_into(x: Tensor, out: Tensor) -> None:
    out.copy_(x.sin())


@CASES.add(needing_gradient, "warning[missing-backward]", "autograd does not record")
def gradient_lost_in_an_out_parameter(x):
    out = torch.empty(x.shape)
    _sine_into(x, out)
    return out + x


@library_op("(Tensor x) -> Tensor")
def _opaque_sine(x):
    return torch.from_numpy(np.sin(x.detach().contiguous().numpy()))


@CASES.add(needing_gradient, "error[missing-backward]", "dropped without an error")
def gradient_dropped(x):
    return _opaque_sine(x).relu_() + x


@library_op("(Tensor x) -> Tensor")
def _open_sine(x):
    return x.contiguous().sin()


@CASES.add(needing_gradient, "error[missing-backward]", "the compiler cannot")
def gradient_dropped_when_compiled(x):
    return _open_sine(x)


@op()
def _normalize(x: Tensor, weight: Tensor) -> Tensor:
    return (x / x.norm(dim=1, keepdim=True) * weight).contiguous()


def _as_if_the_norm_were_constant(grad, x, weight):
    norm = x.norm(dim=1, keepdim=True)
    return grad * weight / norm, (grad * x / norm).sum(0)


with_backward(_normalize, _as_if_the_norm_were_constant)


@CASES.add(lambda: (floats(4, 8, grad=True), floats(8, grad=True)), GRADIENT, "the derivative by `x`")
def term_missing_from_backward(x, weight):
    return _normalize(x, weight)


@op()
def _square(x: Tensor) -> Tensor:
    return x.contiguous() ** 2


with_backward(_square, lambda grad, x: grad * x)


@CASES.add(lambda: (floats(4, 8, grad=True, dtype=torch.float16),), GRADIENT)
def factor_missing_in_half_precision(x):
    return _square(x)


@op()
def _round(x: Tensor) -> Tensor:
    return x.contiguous().round()


with_backward(_round, lambda grad, x: grad)


@CASES.add(needing_gradient, "warning[wrong-gradient]", "may be deliberate")
def straight_through(x):
    return _round(x)


@op()
def _flat_triple(x: Tensor) -> Tensor:
    out = fresh(x)
    raw(out)[:] = 3 * raw(x)
    return out


class _Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return _flat_triple(x.contiguous())

    @staticmethod
    def backward(ctx, grad):
        return _flat_triple(grad)


@CASES.add(needing_gradient, f"{STRIDES} {GRADIENT}", "the strides of its incoming gradient")
def strided_incoming_gradient(x):
    return _Triple.apply(x)


class _Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return _square(x) * x

    @staticmethod
    def backward(ctx, grad):
        return grad * 2 * _square(*ctx.saved_tensors)


@CASES.add(needing_gradient, GRADIENT, "`_Cube` has a backward")
def function_around_ops(x):
    return _Cube.apply(x)


@torch.compiler.assume_constant_result
def _peak(x):
    return int(x.abs().max() * 100)


@op()
def _divide(x: Tensor, by: int) -> Tensor:
    return x.contiguous() / by


@CASES.add(expect="error[wrong-result]", says="`faulty::_divide`: it is given another `by`. Up to `faulty::_square`")
def value_fixed_while_tracing(x):
    return _divide(_square(x), _peak(x))


@CASES.add(expect="error[ctypes] error[dangling-pointer]", says="after a graph break has freed its tensor")
def read_after_a_break(x):
    y, out = x.sin().contiguous(), fresh(x)
    ctypes.memmove(out.data_ptr(), y.data_ptr(), out.nbytes)
    return out


@CASES.add(expect="error[ctypes] error[dangling-pointer]", says="written again afterwards")
def write_after_a_break(x):
    workspace = fresh(x)
    ctypes.memset(workspace.view(-1).data_ptr(), 1, 8)
    return x + 1


@CASES.add(expect="error[ctypes]")
def views_of_a_base_that_lives_on(x):
    x, out = x.contiguous(), fresh(x)
    for row in range(len(x)):
        source, target = x[row], out[row]
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
        del source, target
    return out


@torch.compiler.assume_constant_result
def _draw():
    return int(torch.randint(1, 1000, ()))


@CASES.add(lambda: (torch.arange(4.0),), "error[wrong-result]", "another seed")
def seed_fixed_while_tracing(x):
    return (x * 0 + 1) * _draw()


@op(lambda table, rows: table.new_empty(len(rows), table.shape[1]))
def _lookup(table: Tensor, rows: Tensor) -> Tensor:
    return table.contiguous()[rows]


with_backward(_lookup, lambda grad, table, rows: (torch.zeros_like(table).index_copy(0, rows, grad), None))


@CASES.add(lambda: (floats(200, 8, grad=True), torch.tensor([*range(100, 150), 103])), GRADIENT, "element [103,")
def gradient_wrong_in_one_row(table, rows):
    return _lookup(table, rows)


@op()
def _silu(x: Tensor) -> Tensor:
    return torch.nn.functional.silu(x.contiguous())


with_backward(_silu, lambda grad, x: grad * x.sigmoid())


@CASES.add(lambda: (floats(8, 64, grad=True, dtype=torch.bfloat16),), GRADIENT)
def term_missing_in_bfloat16(x):
    return _silu(x)


@op(lambda logits, labels: logits.new_empty(()))
def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits, labels, ignore_index=0, reduction="sum")


def _ignoring_nothing(grad, logits, labels):
    return grad * (logits.softmax(1) - torch.nn.functional.one_hot(labels, logits.shape[1])), None


with_backward(_cross_entropy, _ignoring_nothing)


@CASES.add(lambda: (floats(16, 500, grad=True), torch.arange(16) % 8 * 7), "warning[wrong-gradient]", "a slope of 0")
def gradient_for_ignored_rows(logits, labels):
    return _cross_entropy(logits, labels)
