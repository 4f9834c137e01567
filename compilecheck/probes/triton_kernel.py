"""Defines a triton kernel. It is apart from the probe that launches it, because importing it needs triton."""

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def double(source: tl.tensor, destination: tl.tensor, size: tl.constexpr) -> None:
    offsets = tl.arange(0, size)
    tl.store(destination + offsets, 2 * tl.load(source + offsets))
