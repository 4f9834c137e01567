"""What the kernels share. Each doubles a vector, and is launched the way its library's users would."""

import atexit
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

ON_GPU = torch.cuda.is_available()
THREADS = 128
_SOURCES = {
    "c": "void twice(const float *x, float *y, long n, void *stream) { while (n--) y[n] = 2 * x[n]; }",
    "cu": """
        __global__ void run(const float *x, float *y, long n) {
            long i = blockIdx.x * blockDim.x + threadIdx.x;
            if (i < n) y[i] = 2 * x[i];
        }
        extern "C" void twice(const float *x, float *y, long n, cudaStream_t stream) {
            run<<<(n + 127) / 128, 128, 0, stream>>>(x, y, n);
        }
    """,
}


def example_inputs():
    return (torch.randn(512, device="cuda" if ON_GPU else "cpu"),)


def shared_library(code: str = _SOURCES["cu" if ON_GPU else "c"]) -> Path:
    """From CUDA on a machine with a GPU, and from C on any other."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    source, library = folder / ("kernel.cu" if ON_GPU else "kernel.c"), folder / "libkernel.so"
    source.write_text(code)
    compiler = ["nvcc", "-arch=native", "-Xcompiler", "-fPIC"] if ON_GPU else ["cc", "-fPIC"]
    subprocess.run([*compiler, "-O2", "-shared", source, "-o", library], check=True)
    return library
