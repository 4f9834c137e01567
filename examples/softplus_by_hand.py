"""The kernel in softplus.py, wrapped by hand with torch alone."""

import torch
from softplus import example_inputs, softplus

__all__ = ["example_inputs", "fn"]


@torch.library.custom_op("examples::softplus", mutates_args=())
def softplus_op(x: torch.Tensor) -> torch.Tensor:
    return softplus(x)


@softplus_op.register_fake
def _(x):
    return x.new_empty(x.shape)


def fn(x):
    return x * softplus_op(x).tanh()
