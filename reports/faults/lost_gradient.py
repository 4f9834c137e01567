"""Shows with plain torch why `torch.compile(chunk_hgrn)` from fla gives a wrong gradient on torch 2.11.

The forward has the shape of `ChunkHGRNFunction`'s: it returns the result of a `to` that has nothing to convert.
"""

import torch


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = 2 * x
        last = out[-1].clone()
        return out.to(x.dtype), last

    @staticmethod
    def backward(ctx, grad, grad_last):
        grad = grad.clone()
        grad[-1] += grad_last
        return 2 * grad


@torch.compiler.disable
def doubled(x):
    return Doubled.apply(x)


for name, function in {"uncompiled": doubled, "compiled": torch.compile(doubled, backend="aot_eager")}.items():
    x = torch.ones(3, requires_grad=True)
    out, last = function(x)
    (out.sum() + last).backward()
    print(f"torch {torch.__version__}, {name}: {x.grad.tolist()}")
