import torch
from common import ON_GPU
from torch.utils.cpp_extension import load_inline

ON_CPU_SOURCE = """
at::Tensor twice(at::Tensor x) {
    auto y = x.clone(at::MemoryFormat::Contiguous);
    for (float *at = y.data_ptr<float>(), *end = at + y.numel(); at != end; at++) *at *= 2;
    return y;
}
"""
ON_GPU_SOURCE = """
#include <c10/cuda/CUDAStream.h>

__global__ void run(float *y, long n) {
    long i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] *= 2;
}
at::Tensor twice(at::Tensor x) {
    auto y = x.clone(at::MemoryFormat::Contiguous);
    run<<<(y.numel() + 127) / 128, 128, 0, c10::cuda::getCurrentCUDAStream()>>>(y.data_ptr<float>(), y.numel());
    return y;
}
"""
extension = load_inline(
    f"compilecheck_twice_{torch.__version__.partition('+')[0].replace('.', '_')}",
    "at::Tensor twice(at::Tensor x);" if ON_GPU else ON_CPU_SOURCE,
    ON_GPU_SOURCE if ON_GPU else None,
    functions=["twice"],
)


def fn(x):
    return extension.twice(x.sin()).relu()
