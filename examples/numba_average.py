"""A numba kernel: an exponential moving average. Needs numba."""

import numba
import torch


@numba.njit
def average_into(values, out, weight):
    level = values[0]
    for index, value in enumerate(values):
        level += weight * (value - level)
        out[index] = level


def average(x):
    out = x.new_empty(x.shape)
    average_into(x.numpy(), out.numpy(), 0.25)
    return out


def broken(x):
    return x - average(x)


@torch.library.custom_op("examples::average", mutates_args=())
def average_op(x: torch.Tensor) -> torch.Tensor:
    return average(x)


@average_op.register_fake
def _(x):
    return x.new_empty(x.shape)


def fixed(x):
    return x - average_op(x)


def example_inputs():
    return (torch.randn(32),)
