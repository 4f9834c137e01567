"""A NineToothed kernel, built on first use or beforehand. Needs ninetoothed and a GPU."""

import functools

import ninetoothed
import torch


def arrangement(left, right, out):
    return left.tile((256,)), right.tile((256,)), out.tile((256,))


def application(left, right, out):
    out = left + right  # noqa: F841 (the assignment is the store)


def build():
    return ninetoothed.make(arrangement, application, tuple(ninetoothed.Tensor(1) for _ in range(3)))


build_once = functools.cache(build)
add_kernel = build()


def broken(x, y):
    out = torch.empty_like(x)
    build_once()(x, y, out)
    return out.relu()


def fixed(x, y):
    out = torch.empty_like(x)
    add_kernel(x, y, out)
    return out.relu()


def example_inputs():
    return torch.randn(1000, device="cuda"), torch.randn(1000, device="cuda")
