"""A loss from a published package, whose kernels are numba inside an `autograd.Function`. It needs `pysdtw`."""

import pysdtw
import torch

distance = pysdtw.SoftDTW(gamma=0.1, use_cuda=False)


def fn(predicted, wanted):
    return distance(predicted.tanh(), wanted).mean()


def example_inputs():
    return torch.randn(4, 12, 3, requires_grad=True), torch.randn(4, 9, 3)
