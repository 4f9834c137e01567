import torch
from common import THREADS
from numba import cuda


@cuda.jit
def kernel(x, y):
    index = cuda.grid(1)
    if index < x.size:
        y[index] = 2 * x[index]


def twice(x):
    y = torch.empty_like(x)
    stream = cuda.external_stream(torch.cuda.current_stream().cuda_stream)
    kernel[-(-x.numel() // THREADS), THREADS, stream](cuda.as_cuda_array(x), cuda.as_cuda_array(y))
    return y


def fn(x):
    return twice(x.sin()).relu()
