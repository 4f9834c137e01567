from collections.abc import Sequence

from ...model.audit import BackwardMissing, Gap
from ...model.events import Event, each
from ..rule import Family, Rule
from .verdict import Verdict, expression_for, on_op, one_for_each_op

RULE = Rule(
    id="missing-backward",
    family=Family.CORRECTNESS,
    summary="A gradient has to pass through a custom op that has no backward.",
    why="""
        With `custom_op`, backward raises, and compiling fails even for a call that never runs it. With `Library` or
        C++, torch only warns, and everything before the op silently gets no gradient from it.

        An op without a backward is fine where nothing needs a gradient through it.
    """,
    remedy="Register a backward with `register_autograd`. If none is wanted, call the op on detached tensors.",
    bad="""
        import torch

        @torch.library.custom_op("example::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        double.register_fake(lambda x: torch.empty_like(x))

        def fn(x):
            return double(x)

        def example_inputs():
            return (torch.randn(4, requires_grad=True),)
    """,
    good="""
        import torch

        @torch.library.custom_op("example::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        double.register_fake(lambda x: torch.empty_like(x))
        double.register_autograd(lambda ctx, grad: double(grad))

        def fn(x):
            return double(x)

        def example_inputs():
            return (torch.randn(4, requires_grad=True),)
    """,
)

_SCRIPT = """
def written(args):
    copies = {{name: value.clone() if torch.is_tensor(value) else value for name, value in args.items()}}
    return tensors_in([op(**copies), [copies[name] for name in {mutates!r}]])

for backend in (None, "aot_eager"):
    args = arguments()
    outputs = (torch.compile(written, backend=backend) if backend else written)(args)
    sum(output.sum() for output in outputs).backward()
    assert {argument}.grad is not None, "the argument got no gradient"
"""
_OBSERVED = {
    Gap.RAISES: "No backward is registered, so the backward pass raises, and so does compiling it.",
    Gap.DROPPED: "No backward is registered, so its share of the gradient is dropped without an error.",
    Gap.DROPPED_WHEN_COMPILED: "No backward is registered. Uncompiled, autograd follows the torch operations in its "
    "kernel; the compiler cannot, and drops that gradient.",
    Gap.UNRECORDED_WRITE: "It writes its result into an argument, which autograd does not record.",
}


def verdicts(events: Sequence[Event]) -> list[Verdict]:
    return one_for_each_op(map(_verdict, each(events, BackwardMissing)))


def _verdict(seen: BackwardMissing) -> Verdict:
    op, is_write = seen.call.op, seen.gap is Gap.UNRECORDED_WRITE
    register = f'Register one with `torch.library.register_autograd("{op.name}", ...)`.'
    if op.mutates:
        register = "Only an op that writes no argument can have one: return a new tensor, and use `register_autograd`."
    return on_op(
        RULE,
        seen.call,
        problem=f"has no backward, and {seen.argument} needs a gradient",
        observed=_OBSERVED[seen.gap],
        remedy=f"{register} If no gradient is wanted, detach {seen.argument} or use `torch.no_grad()`.",
        script=_SCRIPT.format(argument=expression_for(seen.argument), mutates=op.mutates),
        caveat="This is harmless if no gradient is meant to flow through what it writes." if is_write else None,
    )
