import pytest
import torch

from ..support import needs

pytestmark = [pytest.mark.gpu, needs("cupy")]

_SQUARE = """
import cupy

kernel = cupy.RawKernel(
    'extern "C" __global__ void square(const float *x, float *y, long n) {{'
    "  long i = blockIdx.x * 256L + threadIdx.x; if (i < n) y[i] = x[i] * x[i]; }}",
    "square",
)

def launch(x, out, stream):
    with cupy.cuda.ExternalStream(stream):
        kernel(((x.numel() + 255) // 256,), (256,), (x.data_ptr(), out.data_ptr(), x.numel()))

def fn(x):
    x = x.sin()
    out = torch.empty_like(x)
    stream = {stream}
    launch(x, out, stream)
    return out + 1

def example_inputs():
    return (torch.randn(64, 64, device="cuda"),)
"""


def test_the_stream_is_looked_up_inside_the_op_so_that_cuda_graphs_replay_it(fix):
    fixed = fix(_SQUARE.format(stream="torch.cuda.current_stream().cuda_stream"))
    compiled = torch.compile(fixed.holds((torch.randn(5, 7, device="cuda"),)).fn, mode="reduce-overhead")
    for x in torch.randn(4, 300, device="cuda"):
        torch.testing.assert_close(compiled(x.clone()), x.sin() ** 2 + 1)


def test_a_kernel_on_the_default_stream_is_reported(fix):
    result = fix(_SQUARE.format(stream="0")).result
    assert (result.fix.written, [finding.rule for finding in result.findings]) == (True, ["wrong-stream"])
