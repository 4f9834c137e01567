"""A pybind11 function from `load_inline`. Needs a C++ compiler and ninja; the first build is slow."""

import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
torch::Tensor peaks(torch::Tensor x) {
    auto out = x.clone(at::MemoryFormat::Contiguous);
    auto values = out.accessor<float, 1>();
    for (int64_t i = 1; i < out.size(0); i++) values[i] = std::max(values[i], values[i - 1]);
    return out;
}
"""
extension = load_inline("compilecheck_example_peaks", SOURCE, functions=["peaks"])


def broken(x):
    return extension.peaks(x) - x


@torch.library.custom_op("examples::peaks", mutates_args=())
def peaks(x: torch.Tensor) -> torch.Tensor:
    return extension.peaks(x)


@peaks.register_fake
def _(x):
    return x.new_empty(x.shape)


def fixed(x):
    return peaks(x) - x


def example_inputs():
    return (torch.randn(32),)
