"""A small kernel library that knows nothing of torch.compile. `center` has a fault. Needs `cc`."""

import ctypes
import subprocess
import tempfile

import torch

_SOURCE = b"""
static float mean(const float *x, long n) { float sum = 0; for (long i = 0; i < n; i++) sum += x[i]; return sum / n; }
void center(const float *x, float *y, long rows, long n) {
    for (; rows--; x += n, y += n) { float m = mean(x, n); for (long i = 0; i < n; i++) y[i] = x[i] - m; }
}
"""
with tempfile.TemporaryDirectory() as _folder:
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", f"{_folder}/rows.so"], input=_SOURCE, check=True)
    _native = ctypes.CDLL(f"{_folder}/rows.so")
_native.center.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long, ctypes.c_long]


def center(x):
    y = torch.empty(x.shape)
    _native.center(x.data_ptr(), y.data_ptr(), x.numel() // x.shape[-1], x.shape[-1])
    return y


class Center(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return center(x.contiguous())

    @staticmethod
    def backward(ctx, grad):
        return center(grad.contiguous())
