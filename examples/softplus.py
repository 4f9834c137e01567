"""A C kernel that is built on first use and called through ctypes. Needs `cc`.

compilecheck trace examples/softplus.py:fn
compilecheck fix examples/softplus.py:fn
"""

import ctypes
import functools
import subprocess
import tempfile

import torch

SOURCE = b"""
#include <math.h>
void softplus(const float *x, float *y, long n) { while (n--) y[n] = log1pf(expf(x[n])); }
"""
FOLDER = tempfile.TemporaryDirectory()
LIBRARY = f"{FOLDER.name}/softplus.so"
SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long)


@functools.cache
def build():
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-lm", "-o", LIBRARY], input=SOURCE)
    return SIGNATURE(("softplus", ctypes.CDLL(LIBRARY)))


def softplus(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    build()(x.data_ptr(), y.data_ptr(), x.numel())
    return y


def fn(x):
    return x * softplus(x).tanh()


def example_inputs():
    return (torch.randn(4, 8),)
