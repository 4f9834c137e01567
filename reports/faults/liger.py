"""Shows three faults of liger-kernel 0.8.7 with plain torch. Without a GPU, set TRITON_INTERPRET=1."""

import torch
import triton.language as tl
from liger_kernel.ops import rms_norm
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.rope import LigerRopeFunction

torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
if not torch.cuda.is_available():  # the interpreter has no libdevice
    rms_norm.rsqrt = lambda value: tl.rsqrt(value)


def share_off(found, wanted):
    return f"{((found - wanted).norm() / wanted.norm()).item():.0%}"


x, residual, weight = (torch.randn(shape, requires_grad=True) for shape in ((8, 64), (8, 64), (64,)))
skip, incoming = residual * 2, torch.randn(8, 64)
(rms_norm.LigerRMSNormFunction.apply(x, weight, 1e-6) + skip).backward(incoming.clone())
print("RMSNorm: the gradient of a residual is off by", share_off(residual.grad, 2 * incoming))

logits = torch.randn(8, 64, requires_grad=True) * 1
before = logits.detach().clone()
LigerCrossEntropyFunction.apply(logits, torch.randint(64, (8,)), None)
print("Cross entropy: the forward changes the logits by", share_off(logits.detach(), before))

q, k = (torch.randn(2, 8, 4, 16).transpose(1, 2) for _ in range(2))
before = k.clone()
LigerRopeFunction.apply(q, k, torch.randn(1, 8, 16), torch.randn(1, 8, 16))
print("RoPE: the forward changes `k` by", share_off(k, before))
