import numba
import torch


@numba.njit
def kernel(x, y):
    for index in range(x.size):
        y[index] = 2 * x[index]


def twice(x):
    y = torch.empty_like(x)
    kernel(x.numpy(), y.numpy())
    return y


def fn(x):
    return twice(x.sin()).relu()
