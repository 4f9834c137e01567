import pytest
import torch

from .conftest import both_ways

_INPUTS = "\n        def example_inputs():\n            return (torch.randn(4, 8, requires_grad=True),)\n"


@both_ways
def test_arrays_that_a_call_under_no_grad_returns_pass_through_an_op(fix, plain):
    source = """
        @torch.no_grad()
        def extremes(x):
            pairs = [vendor.extremes(row) for row in x.abs().split(99)]
            return [(torch.as_tensor(low), torch.as_tensor(high)) for low, high in pairs]

        def fn(x):
            ((low, high),) = extremes(x * 2)
            return x.gather(1, high[:, None]) - x.gather(1, low[:, None])
    """
    fixed = fix(source + _INPUTS, plain=plain)
    fixed.holds((torch.randn(6, 20, requires_grad=True),))
    assert "adapt" not in fixed.code


@pytest.mark.skipif(torch.__version__.startswith("2.11"), reason="torch loses this gradient, so `fix` declines")
def test_a_function_of_the_users_keeps_its_backward_around_an_op(fix):
    source = """
        class Sine(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                values, slopes = vendor.sine_and_slope(x.detach().numpy())
                ctx.save_for_backward(torch.from_numpy(slopes))
                return torch.from_numpy(values)

            @staticmethod
            def backward(ctx, grad):
                return grad * ctx.saved_tensors[0]

        def fn(x):
            return Sine.apply(x * 2)
    """
    fixed = fix(source + _INPUTS)
    fixed.holds((torch.randn(6, 20, requires_grad=True),))
    assert "adapt" not in fixed.code
