import functools
from types import SimpleNamespace

import ninetoothed
import torch
from common import ON_GPU, THREADS

if not ON_GPU:
    from triton.runtime import driver
    from triton.runtime.jit import type_canonicalisation_dict

    # It asks the GPU about its memory, and spells an annotation in a way that Triton's interpreter does not know.
    utils = SimpleNamespace(get_device_properties=lambda device: {"max_shared_mem": 2**16})
    driver.set_active(SimpleNamespace(get_current_device=int, utils=utils))
    type_canonicalisation_dict["triton.language.constexpr"] = "constexpr"


def arrangement(x, y):
    return x.tile((THREADS,)), y.tile((THREADS,))


def application(x, y):
    y = 2 * x  # noqa: F841 (the assignment is the store)


def build():
    tensors = ninetoothed.Tensor(1), ninetoothed.Tensor(1)
    return ninetoothed.make(arrangement, application, tensors)


build_once = functools.cache(build)
kernel = build()


def fn(x):
    y = torch.empty_like(x)
    kernel(x.sin(), y)
    return y.relu()


def lazy(x):
    y = torch.empty_like(x)
    build_once()(x.sin(), y)
    return y.relu()
