"""Adapted code that reads or changes more than its tensors' values. It is right, or it is refused by name."""

import pytest
import torch

import compilecheck

from ..ops.support import compiled
from .gadgets import launch

STATE = {"gain": 1.0}


def untraceable(x):
    return x if x.isfinite().all() else -x


@compilecheck.adapt
class MainGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return launch(lambda x: x * weight.scale, x) * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        if hasattr(weight, "main_grad"):
            weight.main_grad += grad * x
            return grad * weight, None
        return grad * weight, grad * x


@pytest.mark.skipif(torch.__version__ < "2.8", reason="a saved tensor loses its attributes under hooks")
def test_a_weight_keeps_its_attributes_and_the_trials_leave_them_alone():
    weight, x = torch.nn.Parameter(torch.ones(3)), torch.ones(3, requires_grad=True)
    weight.scale, weight.main_grad = 5.0, torch.zeros(3)
    (result := compiled(lambda x: MainGrad.apply(x, weight), "aot_eager")(x)).sum().backward()
    assert (result.tolist(), weight.main_grad.tolist(), weight.grad) == ([5.0] * 3, [1.0] * 3, None)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.extra = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3), None

    @compilecheck.adapt
    def forward(self, x):
        x = self.second(self.first(x if x.isfinite().all() else -x))
        return x if self.extra is None else x * self.extra


@pytest.mark.parametrize(
    "change",
    [
        lambda net: setattr(net, "extra", torch.nn.Parameter(torch.randn(3))),
        lambda net: setattr(net.second, "weight", net.first.weight),
        lambda net: net.first.weight.register_hook(lambda grad: grad * 2),
    ],
    ids=["added", "tied", "hooked"],
)
def test_parameters_that_change_after_the_compile(change):
    net, x = Net(), torch.randn(2, 3)
    function = compiled(lambda x: net(x), "aot_eager")
    function(x)
    change(net)
    torch.testing.assert_close(*(torch.autograd.grad(run(x).sum(), net.parameters()) for run in (function, net)))


class Stateful(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))
        self.step, self.peak, self.is_ready = step, 0.0, False

    @compilecheck.adapt
    def forward(self, x):
        self.step(self, untraceable(x))
        return x * self.mean


def start(module, x):
    if not module.is_ready:
        module.is_ready = True
        module.mean.copy_(x.mean())


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda module, x: setattr(module, "mean", x.mean()), "it assigns `mean`"),
        (lambda module, x: setattr(module.mean, "data", x.mean()), "assigns an argument's `data`"),
        (lambda module, x: setattr(module, "peak", max(module.peak, float(x.max()))), "change `Stateful.peak`"),
        (start, "only its first call writes"),
    ],
)
def test_state_that_an_op_would_lose_is_refused_and_left_as_it_was(step, reason):
    module = Stateful(step)
    with pytest.raises(torch._dynamo.exc.Unsupported, match=reason):
        compiled(lambda x: module(x), "eager")(torch.rand(8) + 1)
    assert (module.mean.item(), module.peak, module.is_ready) == (0, 0, False)


@compilecheck.adapt
def with_gain(x):
    STATE["peak"] = max(STATE.get("peak", 0), float(untraceable(x).max()))
    return x * STATE["gain"]


def test_globals_are_neither_spoiled_by_trials_nor_read_out_of_order():
    x = torch.rand(8)
    compiled(lambda x: with_gain(x), "eager")(x)
    assert STATE["peak"] == x.max()
    for function in (lambda x: with_gain(x) + STATE["peak"], lambda x: (STATE.update(gain=2.0), with_gain(x))[1]):
        with pytest.raises(torch._dynamo.exc.Unsupported, match="with_gain"):
            compiled(function, "eager")(x)


@compilecheck.adapt
def noisy(x, generator, gain):
    return untraceable(x) + gain * torch.rand(x.shape, generator=generator)


def test_a_generator_is_not_advanced_and_a_changing_float_does_not_recompile():
    ours, theirs, x = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1), torch.zeros(4)
    function = compiled(lambda x, gain: noisy(x, ours, gain), "aot_eager")
    with torch._dynamo.config.patch(recompile_limit=3):
        for gain in (0.5, 1.5, 2.5, 3.5, 4.5):
            torch.testing.assert_close(function(x, gain), noisy(x, theirs, gain))
