import ctypes

import torch
from common import ON_GPU, shared_library

library = ctypes.CDLL(shared_library())
library.twice.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long, ctypes.c_void_p


def twice(x):
    y = torch.empty_like(x)
    library.twice(x.data_ptr(), y.data_ptr(), x.numel(), torch.cuda.current_stream().cuda_stream if ON_GPU else 0)
    return y


def fn(x):
    return twice(x.sin()).relu()
