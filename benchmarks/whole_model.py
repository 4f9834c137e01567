"""A language model of four layers, whose activation launches a kernel in its forward and another in its backward."""

import ctypes

import torch
from torch import nn

WIDTH, HEADS, WORDS = 256, 4, 16384


class Passed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        ctypes.memmove(out.data_ptr(), x.data_ptr(), x.numel() * x.element_size())
        return out

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous()
        out = torch.empty_like(grad)
        ctypes.memmove(out.data_ptr(), grad.data_ptr(), grad.numel() * grad.element_size())
        return out


def activation(x):
    return Passed.apply(x).relu()


embedding, head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
layers = [nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, activation, batch_first=True) for _ in range(4)]
model = nn.Sequential(embedding, *layers, head)


def fn(tokens):
    return nn.functional.cross_entropy(model(tokens).transpose(1, 2), tokens)


def example_inputs():
    return (torch.randint(WORDS, (2, 32)),)
