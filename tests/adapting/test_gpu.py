import pytest
import torch

import compilecheck
from compilecheck import adapting
from compilecheck.model.report import Mechanism, Obstacle

from ..ops.support import compiled
from ..support import needs

pytestmark = [pytest.mark.gpu, needs("triton")]

LIBRARY = """
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def product_kernel(x, y, out, gain, count, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        total = tl.zeros([BLOCK], tl.float32)
        for _ in range(count // count):  # a loop variable has to keep its type, which an fp64 `gain` would change
            total += gain * tl.load(x + at, at < count) * tl.load(y + at, at < count)
        tl.store(out + at, total, at < count)

    def product(x, y, gain):
        x, y = x.contiguous(), y.contiguous()
        out = torch.empty_like(x)
        product_kernel[(triton.cdiv(x.numel(), 128),)](x, y, out, gain, x.numel(), BLOCK=128)
        return out

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, waits):
            ctx.save_for_backward(x)
            ctx.gain = 1.0 if not waits or x.sum() > 0 else 3.0
            return product(x, x, ctx.gain)

        @staticmethod
        def backward(ctx, grad):
            return product(grad, *ctx.saved_tensors, 2 * ctx.gain), None

    @torch.compiler.disable
    def square(x, waits):
        return Square.apply(x, waits)
"""


@pytest.mark.parametrize(
    ("waits", "mechanism", "obstacle"),
    [(False, Mechanism.SPLIT, None), (True, Mechanism.KEPT_GRAPH, Obstacle.WAITS_FOR_THE_GPU)],
)
def test_a_step_under_cuda_graphs(load, waits, mechanism, obstacle):
    library = compilecheck.adapt(load(LIBRARY))
    adapting.take_called()

    def loss(x):
        return library.square(x.sin() + x, waits).cos().sum()

    function = compiled(loss, mode="reduce-overhead")
    for shift in (1, -1, 1, -1, 1):
        x = (torch.randn(300, device="cuda") / 4 + shift).requires_grad_()
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(
            torch.autograd.grad(function(x), x), torch.autograd.grad(loss(x), x), atol=1e-3, rtol=1e-3
        )
    assert [(kernel.mechanism, kernel.rules_out_cuda_graphs) for kernel in adapting.take_called()] == [
        (mechanism, obstacle)
    ]


def test_a_python_float_stays_fp32(load):
    library, x = compilecheck.adapt(load(LIBRARY)), torch.randn(300, device="cuda")
    torch.testing.assert_close(compiled(lambda x: library.product(x, x, 0.3))(x), 0.3 * x * x)
