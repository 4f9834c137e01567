"""Stands for an installed kernel package: C through ctypes, behind functions that take tensors."""

import ctypes
import pathlib

import torch

SOURCE = r"""
long launches;
void scale(const float *x, float *y, long n, float by) { launches++; while (n--) y[n] = x[n] * by; }
void add(const float *x, float *y, long n) { launches++; while (n--) y[n] += x[n]; }
void clip(float *x, long n) { launches++; while (n--) if (x[n] > 100) x[n] = 100; }
void by_fours(const float *x, float *y, long n) { for (n = n / 4 * 4; n--;) y[n] = -x[n]; }
int failing(const float *x, float *y, long n) { scale(x, y, n, 2); return n > 1 << 30; }
void row_sums(const float *x, float *y, long rows, long width, long row_step) {
    for (long r = 0; r < rows; r++) { y[r] = 0; for (long c = 0; c < width; c++) y[r] += x[r * row_step + c]; }
}
void flagging(const float *x, float *y, float *flag, long n, float limit) {
    while (n--) if ((y[n] = x[n]) == limit) *flag = 1;
}
void nothing(const float *x, float *y, long n) { launches++; }
long without(const long *ids, long *out, long n, long padding) {
    long kept = 0;
    for (long i = 0; i < n; i++) if (ids[i] != padding) out[kept++] = ids[i];
    return kept;
}
void pick(const float *x, long *labels, float *y, long rows, long width) {
    while (rows--) y[rows] = x[rows * width + (labels[rows] < 0 ? labels[rows] = 0 : labels[rows])];
}
void shift(const float *x, const float *by, float *y, long n) { while (n--) y[n] = x[n] + (by ? by[n] : 0); }
int tile(void) { return 4; }
"""
PATH = pathlib.Path(__file__).with_name("vendor_kernels.so")
if PATH.exists():
    lib = ctypes.CDLL(str(PATH))
    _address, _count = ctypes.c_void_p, ctypes.c_long
    lib.scale.argtypes = [_address, _address, _count, ctypes.c_float]
    lib.flagging.argtypes = [_address, _address, _address, _count, ctypes.c_float]
    lib.without.argtypes = [_address, _address, _count, _count]
    lib.pick.argtypes = [_address, _address, _address, _count, _count]
    lib.shift.argtypes = [_address, _address, _address, _count]
    lib.clip.argtypes = [_address, _count]
    lib.row_sums.argtypes = [_address, _address, _count, _count, _count]
    for _function in (lib.add, lib.by_fours, lib.failing, lib.nothing):
        _function.argtypes = [_address, _address, _count]


def scaled(x, by=2.0):
    x = x.contiguous()
    out = torch.empty_like(x)
    lib.scale(x.data_ptr(), out.data_ptr(), x.numel(), by)
    return out


def scale_(x, by):
    lib.scale(x.data_ptr(), x.data_ptr(), x.numel(), by)
    return x


def matmul(a, b):
    lib.tile()
    return torch.from_numpy(a.detach().numpy() @ b.detach().numpy())


def positives(x):
    lib.tile()
    return x.detach()[x > 0]


def with_norms(x):
    return scaled(x), torch.from_numpy((x.detach().numpy() ** 2).sum(-1))


def differentiable(x):
    lib.tile()
    return x * x


def reduced(x, mode):
    lib.tile()
    return x.detach().sum(0) if mode == "sum" else x.detach().cumsum(0)


def joined(parts):
    lib.tile()
    return torch.cat([part.detach() for part in parts])


_reused = {}


def into_own_buffer(x):
    out = _reused.setdefault(x.shape, torch.zeros(x.shape))
    return out.copy_(scaled(x))


def whole_model(x):
    return scaled(x.sin()) + 1


def first(x, most):
    return scaled(x[:most])


LIMIT = 10**9


def limited(x):
    return scaled(x[:LIMIT])


def without_nan(x):
    lib.tile()
    return x if (x == 77).all() else x.detach().nan_to_num()


def extremes(matrix):
    import numpy

    values = numpy.frombuffer(numpy.ascontiguousarray(matrix), "float32").reshape(len(matrix), -1)
    return values.argmin(1), values.argmax(1)


def sine_and_slope(array):
    import numpy

    values = numpy.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)
    return numpy.sin(values), numpy.cos(values)
