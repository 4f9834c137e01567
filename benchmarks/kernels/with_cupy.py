import cupy
import torch

kernel = cupy.ElementwiseKernel("float32 x", "float32 y", "y = 2 * x", "twice")


def twice(x):
    y = torch.empty_like(x)
    with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
        kernel(cupy.asarray(x), cupy.asarray(y))
    return y


def fn(x):
    return twice(x.sin()).relu()
