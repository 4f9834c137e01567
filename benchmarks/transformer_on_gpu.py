"""A small transformer with two CUDA kernels in each layer, through each wrapper. Prints reports/transformer-gpu.md."""

import ctypes
import functools
import statistics
import sys
import time
from collections.abc import Callable

import torch
from kernels.common import shared_library
from measuring import processor
from torch import Tensor, nn

import compilecheck
from compilecheck.commands.bench import pace_of

LAYERS, WIDTH, HEADS, TOKENS = 12, 256, 4, 64
ROUNDS, CALLS = 100, 10
OURS = "`compilecheck.custom_op`"
SOURCE = r"""
__global__ void norm_rows(const float *x, float *y) {
    __shared__ float sums[32];
    long i = (long)blockIdx.x * blockDim.x + threadIdx.x;
    float sum = x[i] * x[i];
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = 0;
    for (int warp = 0; warp < blockDim.x / 32; warp++) sum += sums[warp];
    y[i] = x[i] * rsqrtf(sum / blockDim.x + 1e-6f);
}
__global__ void silu_rows(const float *x, float *y) {
    long i = (long)blockIdx.x * blockDim.x + threadIdx.x;
    y[i] = x[i] / (1 + expf(-x[i]));
}
extern "C" void rms_norm(const float *x, float *y, long rows, long width, cudaStream_t stream) {
    norm_rows<<<rows, width, 0, stream>>>(x, y);
}
extern "C" void silu(const float *x, float *y, long rows, long width, cudaStream_t stream) {
    silu_rows<<<rows, width, 0, stream>>>(x, y);
}
"""
HEADING = f"""# A transformer with external kernels

The output of `python benchmarks/transformer_on_gpu.py`. The model has {LAYERS} layers of width {WIDTH}, and runs
forward on {TOKENS} tokens in float32. Each layer launches an RMS norm and a SiLU through ctypes, into out-parameters.
Raw, these launches break the graph, and the model is compiled as it is.

Figures are microseconds for one call: the median and the quartiles of {ROUNDS} rounds of {CALLS} calls, taken in
turns. The last column holds ours against the faster of the other two wrappers, by
[`bench`'s test](../docs/reference/bench.md#method). A CUDA graph's replay runs no wrapper.
"""

library, bare = ctypes.CDLL(shared_library(SOURCE)), torch.library.Library("bare", "DEF")
for kernel in (library.rms_norm, library.silu):
    kernel.argtypes, kernel.restype = (*[ctypes.c_void_p] * 2, *[ctypes.c_long] * 2, ctypes.c_void_p), None
current_stream = torch._C._cuda_getCurrentRawStream


def rms_norm(x: Tensor, y: Tensor) -> None:
    library.rms_norm(x.data_ptr(), y.data_ptr(), TOKENS, WIDTH, current_stream(0))


def silu(x: Tensor, y: Tensor) -> None:
    library.silu(x.data_ptr(), y.data_ptr(), TOKENS, 4 * WIDTH, current_stream(0))


def wrapped(function: Callable[..., None]) -> dict[str, Callable[..., None]]:
    name = function.__name__
    bare.define(f"{name}(Tensor x, Tensor(a!) y) -> ()")
    bare.impl(name, function, "CUDA")
    torch.library.register_fake(f"bare::{name}", lambda x, y: None, lib=bare)
    return {
        "Raw": function,
        "`torch.library.custom_op`": torch.library.custom_op(f"theirs::{name}", function, mutates_args=["y"]),
        "`Library.define/impl`": getattr(torch.ops.bare, name).default,
        OURS: compilecheck.custom_op(f"ours::{name}", function, mutates_args=["y"]),
    }


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor, norm: Callable[..., None], activation: Callable[..., None]) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        norm(x, normed := torch.empty_like(x))
        hidden = self.up(normed)
        activation(hidden, activated := torch.empty_like(hidden))
        return x + self.down(activated)


def model(layers: nn.ModuleList, *kernels: Callable[..., None]) -> Callable[[Tensor], Tensor]:
    @compilecheck.with_own_code
    def forward(x: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x, *kernels)
        return x

    return forward


def microseconds(run: Callable[[Tensor], Tensor], x: Tensor) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(CALLS):
        torch.compiler.cudagraph_mark_step_begin()
        run(x)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1e6 / CALLS


@torch.no_grad()
def main() -> None:
    layers, x = nn.ModuleList(Layer() for _ in range(LAYERS)).cuda(), torch.randn(1, TOKENS, WIDTH, device="cuda")
    norms, activations = wrapped(rms_norm), wrapped(silu)
    in_torch = (
        lambda x, y: y.copy_(nn.functional.rms_norm(x, (WIDTH,), eps=1e-6)),
        lambda x, y: y.copy_(nn.functional.silu(x)),
    )
    expected = model(layers, *in_torch)(x)
    print(
        f"{HEADING}\n{torch.cuda.get_device_name()}, {processor()}; "
        f"Python {sys.version.split()[0]}, torch {torch.__version__}.\n"
    )
    print(f"| Run | {' | '.join(norms)} | Ours is |\n{'|---' * (len(norms) + 2)}|")
    for label, prepare in {
        "uncompiled": lambda function: function,
        "inductor": torch.compile,
        "CUDA graphs": functools.partial(torch.compile, mode="reduce-overhead"),
    }.items():
        runs = {name: prepare(model(layers, norms[name], activations[name])) for name in norms}
        for run in runs.values():
            microseconds(run, x)
            torch.compiler.cudagraph_mark_step_begin()
            torch.testing.assert_close(run(x), expected, rtol=1e-3, atol=1e-3)
        rounds = [{name: microseconds(run, x) for name, run in runs.items()} for _ in range(ROUNDS)]
        times = {name: [one[name] for one in rounds] for name in runs}
        rival = min((times[name] for name in runs if name not in ("Raw", OURS)), key=statistics.median)
        cells = ("{1:.0f} ({0:.0f} to {2:.0f})".format(*statistics.quantiles(one)) for one in times.values())
        pace = pace_of(times[OURS], rival).value.replace("same", "no different")
        print(f"| {label} | {' | '.join(cells)} | {pace} |", flush=True)


if __name__ == "__main__":
    main()
