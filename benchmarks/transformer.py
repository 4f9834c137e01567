"""A transformer of LAYERS layers, each of which calls C through ctypes."""

import ctypes
import os

import torch
from torch import nn

WIDTH, HEADS = 32, 4


def copy(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return out


copy_op = torch.library.custom_op("benchmarks::copy", copy, mutates_args=())
copy_op.register_fake(lambda x: x.new_empty(x.shape))


class Layer(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.kernel(self.norms[1](x)))


class Transformer(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.layers = nn.ModuleList(Layer(kernel) for _ in range(int(os.environ.get("LAYERS", "12"))))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


raw, wrapped = Transformer(copy), Transformer(copy_op)


def example_inputs():
    return (torch.randn(2, 16, WIDTH),)
