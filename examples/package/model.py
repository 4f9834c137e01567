"""A model that uses the library beside it."""

import rownorm
import torch

layer = torch.nn.Linear(8, 8)


def fn(x):
    return rownorm.Center.apply(layer(x)).relu()


def example_inputs():
    return (torch.randn(4, 8),)
