import cutlass.cute as cute
import torch
from common import THREADS, example_inputs
from cuda.bindings.driver import CUstream
from cutlass.cute.runtime import from_dlpack


@cute.kernel
def kernel(x: cute.Tensor, y: cute.Tensor):
    index = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    if index < x.shape[0]:
        y[index] = 2 * x[index]


@cute.jit
def launch(x: cute.Tensor, y: cute.Tensor, stream: CUstream):
    kernel(x, y).launch(grid=((x.shape[0] + THREADS - 1) // THREADS, 1, 1), block=(THREADS, 1, 1), stream=stream)


compiled = cute.compile(launch, *(from_dlpack(*example_inputs()).mark_layout_dynamic() for _ in range(2)), CUstream(0))


def twice(x):
    y = torch.empty_like(x)
    stream = CUstream(torch.cuda.current_stream().cuda_stream)
    compiled(from_dlpack(x).mark_layout_dynamic(), from_dlpack(y).mark_layout_dynamic(), stream)
    return y


def fn(x):
    return twice(x.sin()).relu()
