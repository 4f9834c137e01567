from collections.abc import Sequence

from ...model.audit import CachedByAddress, GradientLayoutMattered, KernelKind, LayoutMattered
from ...model.events import Event, each
from ..rule import Family, Rule, Strategy
from .verdict import Verdict, expression_for, on_op, one_for_each_op
from .wrong_gradient import for_layout

RULE = Rule(
    id="assumes-contiguous",
    family=Family.CORRECTNESS,
    strategies=(Strategy.MAKE_CONTIGUOUS,),
    summary="A kernel gives another result for the same values in another memory layout.",
    why="""
        A kernel that walks from `data_ptr()` reads the wrong elements of a transposed or sliced tensor, and nothing
        raises. Such tensors come from `.T`, `chunk()` and `channels_last`, and as gradients.

        It is the target's inputs that are varied, so a `contiguous()` or a check in the caller counts.
    """,
    remedy="Call `contiguous()` before the launch, pass the strides to the kernel, or raise for other layouts.",
    bad="""
        import ctypes
        import torch

        @torch.library.custom_op("example::copy", mutates_args=())
        def copy(x: torch.Tensor) -> torch.Tensor:
            out = x.new_empty(x.shape)
            ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
            return out

        copy.register_fake(lambda x: x.new_empty(x.shape))

        def fn(x):
            return copy(x)
    """,
    good="""
        import ctypes
        import torch

        @torch.library.custom_op("example::copy", mutates_args=())
        def copy(x: torch.Tensor) -> torch.Tensor:
            x, out = x.contiguous(), x.new_empty(x.shape)
            ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
            return out

        copy.register_fake(lambda x: x.new_empty(x.shape))

        def fn(x):
            return copy(x)
    """,
)

_SCRIPT = """
strided, packed = arguments(), arguments()
{packed} = {packed}.contiguous()
torch.manual_seed(0)
expected = op(**packed)
torch.manual_seed(0)
try:
    actual = op(**strided)
except Exception as error:
    print("It refuses this layout, which is fine:", error)
else:
    assert_same(tensors_in([actual, strided]), tensors_in([expected, packed]))
"""
_OFFSET_SCRIPT = """
shifted = arguments()
{shifted} = torch.stack([torch.zeros_like({shifted}), {shifted}])[1]
assert_same(op(**shifted), op(**arguments()))
"""
_REQUIRED = "The example passes this layout too. If it is the one that the kernel needs, have it refuse the others."


def verdicts(events: Sequence[Event]) -> list[Verdict]:
    # A cache by the address of integers is found last, and its stale entries may have changed the earlier results.
    stale = {cache.call.op.name for cache in each(events, CachedByAddress) if cache.outlives_tensor}
    layouts = (seen for seen in each(events, LayoutMattered) if seen.call.op.name not in stale)
    gradients = (seen for seen in each(events, GradientLayoutMattered) if seen.is_launch)
    return one_for_each_op([*map(_verdict, layouts), *(for_layout(RULE, seen) for seen in gradients)])


def _verdict(seen: LayoutMattered) -> Verdict:
    name = seen.argument.parameter
    if seen.offset:
        return on_op(
            RULE,
            seen.call,
            problem=f"ignores the storage offset of {seen.argument}",
            observed=f"{seen.argument} starts at element {seen.offset}. Compared with a copy, {seen.detail}.",
            remedy="Take the address from the tensor's own `data_ptr()`, and not from its storage.",
            script=_OFFSET_SCRIPT.format(shifted=expression_for(seen.argument, arguments="shifted")),
        )
    if seen.call.op.kind is not KernelKind.OP:
        remedy = f"Make {seen.argument} contiguous before the launch, or pass its strides to the kernel."
    elif name in seen.call.op.mutates:
        remedy = f"Raise unless `{name}.is_contiguous()`, or work on a contiguous copy and `copy_` it back."
    else:
        remedy = f"Begin the op with `{name} = {name}.contiguous()`, or pass the strides to the kernel."
    return on_op(
        RULE,
        seen.call,
        problem=f"ignores the strides of {seen.argument}",
        observed=f"{seen.argument} has strides {seen.strides}. Compared with a contiguous copy, {seen.detail}.",
        remedy=remedy,
        script=_SCRIPT.format(packed=expression_for(seen.argument, arguments="packed")),
        caveat=_REQUIRED if seen.may_be_required else None,
    )
