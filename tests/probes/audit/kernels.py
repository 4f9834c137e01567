"""Kernels that are no ops. Each target is named after the findings that it gets, apart from its graph breaks."""

import ctypes

import numpy as np
import torch
from torch.autograd import Function


def raw(tensor, count=None):
    memory = (ctypes.c_float * (count or tensor.numel())).from_address(tensor.data_ptr())
    return np.frombuffer(memory, np.float32)


def cube(x):
    x = x.contiguous()
    out = torch.empty_like(x)
    raw(out)[:] = raw(x) ** 3
    return out


def slope(x, grad, factor=3):
    out = x.new_empty(x.shape)
    raw(out)[:] = factor * raw(x) ** 2 * raw(grad)
    return out


class Cube(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return cube(x)

    @staticmethod
    def backward(ctx, grad):
        return slope(ctx.saved_tensors[0].contiguous(), grad.contiguous())


class WrongFactor(Cube):
    @staticmethod
    def backward(ctx, grad):
        return slope(ctx.saved_tensors[0].contiguous(), grad.contiguous(), 2)


class RawGradient(Cube):
    @staticmethod
    def backward(ctx, grad):
        return slope(ctx.saved_tensors[0].contiguous(), grad)


class RawSaved(Cube):
    @staticmethod
    def backward(ctx, grad):
        return slope(*ctx.saved_tensors, grad.contiguous())


class ReusesSaved(Cube):
    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].contiguous()
        raw(x)[:] = 3 * raw(x) ** 2
        return x * grad


class OverwritesInput(Function):
    @staticmethod
    def forward(ctx, x):
        x = x.contiguous()
        raw(x)[:] *= 2
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class StraightThrough(Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: grad)


def copy_rows(x, out, row_stride, column_stride):
    rows, columns = x.shape
    source = raw(x, 1 + (rows - 1) * row_stride + (columns - 1) * column_stride)
    raw(out)[:] = np.lib.stride_tricks.as_strided(source, (rows, columns), (4 * row_stride, 4 * column_stride)).ravel()


def sound(x):
    out = x.new_empty(x.shape)
    copy_rows(x.detach(), out, *x.stride())
    return Cube.apply(x) + StraightThrough.apply(x) + cube(x.detach()) + out


def wrong_gradient(x):
    return WrongFactor.apply(x)


def assumes_contiguous__gradient(x):
    return RawGradient.apply(x)


def assumes_contiguous__saved(x):
    return RawSaved.apply(x)


def assumes_contiguous__launcher(x):
    return slope(x.detach(), torch.ones(x.shape))


def assumes_contiguous__offset(x):
    x = x.contiguous()
    memory = (ctypes.c_float * x.numel()).from_address(x.untyped_storage().data_ptr())
    return torch.tensor(np.frombuffer(memory, np.float32).copy())


def backward_mutation(x):
    hidden = x + 1
    return hidden.sin() + ReusesSaved.apply(hidden)


def undeclared_mutation(x):
    return OverwritesInput.apply(x + 1)


def out_of_bounds_write(x):
    out = x.new_empty(x.shape)
    raw(out, -(-out.numel() // 16) * 16)[:] = 1
    return out


def out_of_bounds_read(x):
    x = x.contiguous()
    return torch.tensor(raw(x, -(-x.numel() // 16) * 16).sum())


def uninitialized_output__past_one_block(x):
    x, out = x.contiguous(), x.new_empty(x.shape)
    raw(out).reshape(x.shape)[:, :1024] = raw(x).reshape(x.shape)[:, :1024]
    return out


def _doubled_in_place_if_transposed(x):
    columns = x.mT.contiguous()
    raw(columns)[:] *= 2
    return columns.mT


def in_place_for_one_layout(x):
    return _doubled_in_place_if_transposed(x.detach() + 0)


exec("def dynamic_func(x): return {'x': x, 'address': x.data_ptr()}", _GENERATED := {})
exec("def run(x): return dynamic_func(x)['x'] + 1", _TRITON := {"__name__": "triton.runtime.jit", **_GENERATED})


def as_triton_launches_on_a_gpu(x):
    """It first passes the arguments to a function that it has generated."""
    return _TRITON["run"](x)


def assumes_contiguous__after_many_layers(x):
    hidden = (x := x.detach()).contiguous()
    for _ in range(40):
        hidden = _doubled_list([hidden])[0].view(x.shape) / 2
    return hidden + _doubled_list([x])[0].view(x.shape)


def wrong_result__with_breaks(x):
    torch._dynamo.graph_break()
    return x + torch.compiler.is_compiling()


def example_inputs():
    return (torch.randn(4, 8, requires_grad=True),)


def out_of_bounds_write__that_turns_zero_into_zero(x):
    x = x.contiguous()
    out, whole_blocks = torch.empty_like(x), -(-x.numel() // 8) * 8
    raw(out, whole_blocks)[:] = 2 * raw(x, whole_blocks)
    return out


def _doubled_list(tensors):
    return [torch.tensor(2 * raw(tensor)) for tensor in tensors]


def assumes_contiguous__in_a_list(x):
    return _doubled_list([x])


class Steep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 5


def wrong_gradient__in_a_training_step(x):
    weight = x.detach().clone().requires_grad_()
    Steep.apply(weight).square().sum().backward()
    return weight.grad
