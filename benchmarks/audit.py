"""What the audit costs in time and in memory. Prints reports/audit.md."""

import functools
import os
import sys
import tempfile
from pathlib import Path

from measuring import COMMAND, heading, largest_peak_megabytes, seconds, typical_pair

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
GIGABYTE = "f32[16384,16384]"

KERNELS = """\
import ctypes
import torch

@torch.library.custom_op("benchmark::sine", mutates_args=())
def sine(x: torch.Tensor) -> torch.Tensor:
    return torch.sin(x, out=x.new_empty(x.shape))

@torch.library.custom_op("benchmark::times_cosine", mutates_args=())
def times_cosine(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return torch.cos(x, out=x.new_empty(x.shape)).mul_(grad)

@torch.library.custom_op("benchmark::negate_", mutates_args=("x",))
def negate_(x: torch.Tensor) -> None:
    x.neg_()

@torch.library.custom_op("benchmark::total", mutates_args=())
def total(x: torch.Tensor) -> torch.Tensor:
    return x.sum()

sine.register_fake(lambda x: x.new_empty(x.shape))
times_cosine.register_fake(lambda grad, x: x.new_empty(x.shape))
total.register_fake(lambda x: x.new_empty(()))
sine.register_autograd(
    lambda ctx, grad: times_cosine(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

def small(x):
    return sine(x * 2).relu() + 1

def thousand_calls(x):
    for _ in range(1000):
        x = sine(x)
    return x

def copy(x):
    x = x.contiguous()
    out = torch.empty_like(x)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return out

class Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return copy(x)

    @staticmethod
    def backward(ctx, grad):
        return copy(grad)

def layers(x, count):
    for _ in range(count):
        x = Copy.apply(x).tanh() + x
    return x
"""
UNCOMPILED = """\
import sys, time, torch, kernels
x = torch.randn(16384, 16384, requires_grad=sys.argv[2] == "grad")
output = getattr(kernels, sys.argv[1])(x)
if x.requires_grad:
    output.backward(torch.ones_like(output))
time.sleep(0.2)
"""
TIMED = {
    "A C kernel through ctypes": [f"{EXAMPLES}/softplus_by_hand.py:fn"],
    "An op with a backward": ["kernels:small", "-i", "f32[64,64]:grad"],
    "An op that is called 1,000 times": ["kernels:thousand_calls", "-i", "f32[64,64]"],
}
LARGE = {
    "A new output": ("sine", ""),
    "A new output, and a backward": ("sine", "grad"),
    "In place": ("negate_", ""),
    "A scalar output": ("total", ""),
}


def timed(arguments: list[str], status: int = 0) -> list[float]:
    quick, full = (
        functools.partial(seconds, [[COMMAND, "trace", *arguments, *more]], status) for more in (["--quick"], [])
    )
    quick()  # builds the C++ that both then find cached
    return typical_pair(quick, full, rounds=3)


def main() -> None:
    heading("The audit", "`trace` runs at the same time as `trace --quick`; of three pairs, the median is shown.")
    print("| Target | `trace --quick` | `trace` | Added | Target |\n|---|---|---|---|---|")
    for name, arguments in TIMED.items():
        without, audited = timed(arguments)
        print(f"| {name} | {without:.1f} s | {audited:.1f} s | {audited / without - 1:.0%} | 25% |", flush=True)

    print("\n## Layers\n\nEach layer calls one `autograd.Function`, with a ctypes kernel in both passes.\n")
    print("| Layers | `trace --quick` | `trace` | The audit |\n|---|---|---|---|")
    for count in (4, 40):
        without, audited = timed(["kernels:layers", "-i", "f32[64,64]:grad", "-i", str(count)], status=1)
        print(f"| {count} | {without:.1f} s | {audited:.1f} s | {audited - without:.1f} s |", flush=True)

    print("\n## Memory\n\nThe peak of the largest process, with one op on a 1 GiB input, under all three backends.\n")
    print("| Op | Uncompiled | `trace` | Ratio | Target |\n|---|---|---|---|---|")
    for name, (op, grad) in LARGE.items():
        plain = largest_peak_megabytes([sys.executable, "-c", UNCOMPILED, op, grad])
        traced = largest_peak_megabytes([COMMAND, "trace", f"kernels:{op}", "-i", GIGABYTE + (grad and ":grad")])
        print(f"| {name} | {plain:,.0f} MB | {traced:,.0f} MB | {traced / plain:.2f} | 4 |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("kernels.py").write_text(KERNELS)
        main()
