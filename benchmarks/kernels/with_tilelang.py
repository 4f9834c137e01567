import tilelang
import tilelang.language as T
import torch
from common import ON_GPU, THREADS

SIZE = T.dynamic("size")


@T.prim_func
def program(x: T.Tensor((SIZE,), "float32"), y: T.Tensor((SIZE,), "float32")):
    with T.Kernel(T.ceildiv(SIZE, THREADS), threads=THREADS) as block:
        for thread in T.Parallel(THREADS):
            y[block * THREADS + thread] = 2 * x[block * THREADS + thread]


kernel = tilelang.compile(program, target="cuda" if ON_GPU else "c")


def twice(x):
    y = torch.empty_like(x)
    kernel(x, y)
    return y


def fn(x):
    return twice(x.sin()).relu()
