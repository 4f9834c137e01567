import cffi
import torch
from common import ON_GPU, shared_library

ffi = cffi.FFI()
ffi.cdef("void twice(const float *x, float *y, long n, void *stream);")
library = ffi.dlopen(str(shared_library()))


def twice(x):
    y = torch.empty_like(x)
    stream = ffi.cast("void *", torch.cuda.current_stream().cuda_stream if ON_GPU else 0)
    library.twice(ffi.cast("float *", x.data_ptr()), ffi.cast("float *", y.data_ptr()), x.numel(), stream)
    return y


def fn(x):
    return twice(x.sin()).relu()
