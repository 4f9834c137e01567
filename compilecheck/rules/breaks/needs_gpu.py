from ..rule import Family, Rule
from .kind import BreakKind

RULE = Rule(
    id="needs-gpu",
    family=Family.COMPILING,
    summary="A Triton kernel runs in Triton's interpreter, which torch cannot capture.",
    why="""
        On a GPU, torch records a Triton launch in the graph by itself. With `TRITON_INTERPRET=1` the kernel is
        an ordinary Python object, Dynamo traces into the interpreter, and the break says nothing about the kernel.
    """,
    remedy="Do not wrap the kernel. Check it on a machine with a GPU, without `TRITON_INTERPRET`.",
    bad="""
        # TRITON_INTERPRET=1 compilecheck trace example.py:fn
        import torch
        import triton
        import triton.language as tl

        @triton.jit
        def double(source, target, count, BLOCK: tl.constexpr):
            at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
            tl.store(target + at, 2 * tl.load(source + at, at < count), at < count)

        def fn(x):
            x, out = x.contiguous(), x.new_empty(x.shape)
            double[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), BLOCK=64)
            return out
    """,
    good="""
        # compilecheck trace example.py:fn --device cuda
        import torch
        import triton
        import triton.language as tl

        @triton.jit
        def double(source, target, count, BLOCK: tl.constexpr):
            at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
            tl.store(target + at, 2 * tl.load(source + at, at < count), at < count)

        def fn(x):
            x, out = x.contiguous(), x.new_empty(x.shape)
            double[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), BLOCK=64)
            return out
    """,
)

KIND = BreakKind(
    RULE,
    describe=lambda site: "launches a Triton kernel in Triton's interpreter, and torch captures one only on a GPU",
    remedy=lambda site: "Do not wrap it. Check again on a machine with a GPU, without TRITON_INTERPRET.",
    matches=lambda site: site.found.is_in_triton_interpreter,
    can_be_hoisted=False,
)
