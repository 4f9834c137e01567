"""A kernel library, as its users find it in site-packages. Its kernels are NumPy on raw addresses."""

import ctypes

import numpy as np
import torch
from torch.autograd import Function

SETTINGS = {"rows": 1}
_generator = np.random.default_rng()


def raw(tensor):
    assert tensor.is_contiguous()
    memory = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
    return np.frombuffer(memory, np.float32).reshape(tuple(tensor.shape))


def launch(kernel, *tensors):
    tensors = [tensor.contiguous() for tensor in tensors]
    return torch.tensor(kernel(*map(raw, tensors)))


class Gate(Function):
    """Saves an input, a view of one, its output and a new tensor, and reads which gradients are wanted."""

    @staticmethod
    def forward(ctx, x, weight, gain):
        gate = launch(lambda x: 1 / (1 + np.exp(-x)), x)
        out = launch(lambda gate, weight: gain * gate * weight, gate, weight)
        ctx.save_for_backward(gate, weight.view(1, -1), out)
        ctx.gain, ctx.trains = gain, weight.requires_grad
        return out

    @staticmethod
    def backward(ctx, grad):
        gate, weight, out = ctx.saved_tensors
        for_x = launch(lambda grad, gate, out: grad * out * (1 - gate), grad, gate, out)
        for_weight = (grad * gate * ctx.gain).reshape(-1, weight.shape[1]).sum(0) if ctx.trains else None
        return for_x, for_weight, None


def gate(x, weight, gain=2.0):
    return Gate.apply(x.tanh(), weight, gain) + 1


@torch.compiler.disable
def disabled_gate(x, *, weight):
    return Gate.apply(x, weight, 1.0)


class Thrifty(Function):
    """Its backward overwrites the incoming gradient and the saved tensor."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return launch(np.square, x)

    @staticmethod
    def backward(ctx, grad):
        grad, x = grad.contiguous(), ctx.saved_tensors[0].contiguous()
        raw(x)[...] *= 2
        raw(grad)[...] *= raw(x)
        return grad


class Closure(Function):
    """Leaves a function on `ctx`, and returns a second result that has no gradient."""

    @staticmethod
    def forward(ctx, x):
        slope = np.cos(raw(x.contiguous()))
        ctx.rule = lambda grad: grad * slope
        signs = launch(np.sign, x)
        ctx.mark_non_differentiable(signs)
        return launch(np.sin, x), signs

    @staticmethod
    def backward(ctx, grad, _):
        return launch(ctx.rule, grad)


class Halve(Function):
    @staticmethod
    def forward(ctx, x):
        raw(x)[...] /= 2
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return launch(lambda grad: grad / 2, grad)


class Noise(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(noise := launch(lambda x: 1 + _generator.random(x.shape, np.float32), x))
        return x * noise

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class Traceable(Function):
    forward = staticmethod(lambda ctx, x: x * 3)
    backward = staticmethod(lambda ctx, grad: grad * 3)


def make_scale(factor):
    class Scale(Function):
        forward = staticmethod(lambda ctx, x: launch(lambda x: x * factor, x))
        backward = staticmethod(lambda ctx, grad: launch(lambda grad: grad * factor, grad))

    return Scale.apply


def clipped(x):
    """Branches on values, outside any Function."""
    return x / x.norm() if x.norm() > 4 else x.sin()


def positives(x):
    return x.flatten()[torch.from_numpy(np.flatnonzero(raw(x.detach().contiguous()) > 0))]


def first_rows(x):
    return x[: SETTINGS["rows"]] * 1 if x.isfinite().all() else x


def zero_first_(x):
    raw(x)[0] = 0


def flat(x):
    return torch.from_numpy(raw(x).reshape(-1)) if x.isfinite().all() else x.flatten()


def projected(x, weight):
    return torch.nn.functional.linear(x, weight) if x.isfinite().all() else x


def describe(x):
    return object() if raw(x).any() else None


class Layer(torch.nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.linear, self.weight = torch.nn.Linear(width, width), torch.nn.Parameter(torch.randn(width))

    def forward(self, x):
        return gate(self.linear(x), self.weight)


def note_stray():
    raise IndexError


def last_valid(x, mask, places):
    """Finds its way through memory by a mask and by fractions, which C would do without any check."""
    lengths, columns = raw(mask).sum(1).astype(int), (raw(places) * x.shape[1]).astype(int)
    if not all(0 <= at < x.shape[1] for at in (*(lengths - 1), *columns)):
        note_stray()
    return launch(lambda x: x[np.arange(len(x)), lengths - 1] + x[np.arange(len(x)), columns], x)
