"""What a call costs through each wrapper, on the GPU if there is one. Prints one table of reports/wrapper*.md."""

import ctypes
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch
from kernels.common import shared_library
from measuring import processor
from torch import Tensor

import compilecheck

LAUNCHES, ROUNDS = 100, 200
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SOURCES = {
    "cpu": "void halve(const float *x, float *y, long n, void *stream) { while (n--) y[n] = x[n] / 2; }",
    "cuda": """
        __global__ void run(const float *x, float *y) { y[threadIdx.x] = x[threadIdx.x] / 2; }
        extern "C" void halve(const float *x, float *y, long n, cudaStream_t stream) { run<<<1, n, 0, stream>>>(x, y); }
    """,
}
WRAPPERS = ("torch.library.custom_op", "Library.define/impl", "compilecheck.custom_op", "compilecheck.jit_op")
HEADING = """# The cost of a wrapper

Microseconds of host time for each launch of a tiny ctypes kernel, in a chain of 100. The wrappers take turns, and each
figure is the fastest of 200 rounds. `Library.define/impl` is the bare registration, which bumps no versions and checks
no aliases.

The ratio compares `compilecheck.custom_op` with it: uncompiled, what each adds to the raw call (target 0.6); under
inductor, the whole call (target 0.85). An uncompiled forward and backward may take 1.25x the raw call, which is a
plain `autograd.Function`. On a GPU, the out-parameter chain under inductor must be no slower than the raw one.

`make benchmarks` rebuilds this page. `python benchmarks/wrapper.py` on a machine with a GPU prints
[wrapper-gpu.md](wrapper-gpu.md)."""
LIBRARY = torch.library.Library("bare", "DEF")


halve = ctypes.CDLL(shared_library(SOURCES[DEVICE])).halve
halve.argtypes, halve.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long, ctypes.c_void_p), None
current_stream = torch._C._cuda_getCurrentRawStream if DEVICE == "cuda" else int


def into(x: Tensor, y: Tensor) -> None:
    halve(x.data_ptr(), y.data_ptr(), 64, current_stream(0))


def new(x: Tensor) -> Tensor:
    y = torch.empty_like(x)
    halve(x.data_ptr(), y.data_ptr(), 64, current_stream(0))
    return y


def wide(
    x: Tensor, y: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, e: Tensor, f: Tensor,
    rows: int, columns: int, scale: float, eps: float, causal: bool, tiles: list[int],
) -> None:  # fmt: skip
    halve(x.data_ptr(), y.data_ptr(), 64, current_stream(0))


def wrapped(function: Callable[..., object], mutated: list[str]) -> dict[str, Callable[..., object]]:
    name, fake = function.__name__, (lambda *_: None) if mutated else torch.empty_like
    LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=mutated))
    LIBRARY.impl(name, function, DEVICE.upper())
    ops = [
        torch.library.custom_op(f"theirs::{name}", function, mutates_args=mutated),
        getattr(torch.ops.bare, name).default,
        compilecheck.custom_op(f"ours::{name}", function, mutates_args=mutated),
        compilecheck.jit_op(f"jit::{name}", function, mutates_args=mutated),
    ]
    for op in ops:
        torch.library.register_fake(op, lambda *args: fake(*args))
    return {"Raw": function, **dict(zip(WRAPPERS, ops, strict=True))}


def with_gradients() -> dict[str, Callable[..., object]]:
    trained = compilecheck.with_own_code(new)
    trained.__name__ = "trained"

    class Raw(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: trained(x))

    ops = wrapped(trained, [])
    for name in WRAPPERS:
        torch.library.register_autograd(ops[name], lambda ctx, grad, op=ops[name]: op(grad))
    return {**ops, "Raw": Raw.apply}


def chain(op: Callable[..., object], case: str) -> Callable[[Tensor, list[Tensor]], Tensor]:
    @compilecheck.with_own_code
    def model(x: Tensor, others: list[Tensor]) -> Tensor:
        for _ in range(LAUNCHES // 2 if case == "trained" else LAUNCHES):
            if case in ("new", "trained"):
                x = op(x)
                continue
            y = torch.empty_like(x)
            if case == "wide":
                op(x, y, *others, 8, 8, 0.5, 1e-6, True, [4, 4])
            else:
                op(x, y)
            x = y
        return x

    return model


def microseconds(ops: dict[str, Callable[..., object]], case: str) -> dict[tuple[str, str], float]:
    x = torch.full((64,), 2.0**100, device=DEVICE, requires_grad=case == "trained")
    others, ones = [torch.ones(64, device=DEVICE) for _ in range(6)], torch.ones_like(x)
    models = {("uncompiled", name): chain(op, case) for name, op in ops.items()}
    models |= {("inductor", name): torch.compile(chain(ops[name], case), fullgraph=True) for name in WRAPPERS}

    def step(model: Callable[..., Tensor]) -> Tensor:
        y = model(x, others)
        return torch.autograd.grad(y, x, ones)[0] if x.requires_grad else y

    for model in models.values():
        assert torch.equal(step(model), step(models["uncompiled", "Raw"]))
    fastest = dict.fromkeys(models, float("inf"))
    for _ in range(ROUNDS):
        for key, model in models.items():
            began = time.perf_counter()
            step(model)
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            fastest[key] = min(fastest[key], (time.perf_counter() - began) * 1e6 / LAUNCHES)
    return fastest


def import_milliseconds() -> float:
    program = "from time import time; import torch; t = time(); from compilecheck import custom_op; print(time() - t)"
    return 1000 * statistics.median(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(5))


def main() -> None:
    if "--heading" in sys.argv:
        print(HEADING)
    hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(f"\n## torch {torch.__version__}, {hardware}\n\n{processor()}; Python {sys.version.split()[0]}. ", end="")
    print(f"`from compilecheck import custom_op` takes {import_milliseconds():.0f} ms after torch (target: 30).\n")
    print(f"| Kernel | Run | Raw | {' | '.join(f'`{name}`' for name in WRAPPERS)} | Ratio |\n{'|---' * 8}|")
    for label, case, ops in (
        ("Out-parameter", "into", wrapped(into, ["y"])),
        ("New tensor", "new", wrapped(new, [])),
        ("14 arguments", "wide", wrapped(wide, ["y"])),
        ("Forward and backward", "trained", with_gradients()),
    ):
        times = microseconds(ops, case)
        for run in ("uncompiled", "inductor"):
            raw = times.get((run, "Raw"), 0)
            ratio = (times[run, "compilecheck.custom_op"] - raw) / (times[run, "Library.define/impl"] - raw)
            cells = [f"{times[run, name]:.2f}" if (run, name) in times else "" for name in ops]
            print(f"| {label} | {run} | {' | '.join(cells)} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
