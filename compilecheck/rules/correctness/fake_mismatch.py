from collections.abc import Sequence

from ...model.audit import ChecksSizes, FakeDiffered, FakeRaised
from ...model.events import Event, each
from ...model.kernels import Varied
from ..rule import Family, Rule, Strategy
from .verdict import Verdict, on_op, one_for_each_op

RULE = Rule(
    id="fake-mismatch",
    family=Family.CORRECTNESS,
    strategies=(Strategy.WRITE_FAKE,),
    summary="A custom op's fake gives another shape, dtype, device or strides than its kernel does.",
    why="""
        The compiler never runs the kernel. It plans every later operation from the fake's result, so a wrong one
        ends in an assertion at best, and in misread memory at worst.

        A fake is often right only for the example: for a square input, a round size or a contiguous layout.
    """,
    remedy="Allocate the outputs the same way in both, best through one function that they share.",
    bad="""
        import torch

        @torch.library.custom_op("example::gram", mutates_args=())
        def gram(x: torch.Tensor) -> torch.Tensor:
            return x @ x.T

        gram.register_fake(lambda x: x.new_empty(x.shape))

        def fn(x):
            return gram(x)
    """,
    good="""
        import torch

        @torch.library.custom_op("example::gram", mutates_args=())
        def gram(x: torch.Tensor) -> torch.Tensor:
            return x @ x.T

        gram.register_fake(lambda x: x.new_empty(x.shape[0], x.shape[0]))

        def fn(x):
            return gram(x)
    """,
)

_SCRIPT = """
args = {name: value.detach() if torch.is_tensor(value) else value for name, value in arguments().items()}
torch.library.opcheck(op, (), args, test_utils="test_faketensor")
"""
_UNEQUAL = "Sizes that agree in the example differ here. If the op cannot take that, have it raise."


def verdicts(events: Sequence[Event]) -> list[Verdict]:
    # That an op takes unequal sizes means something only if it refuses others.
    checks_sizes = {event.op for event in each(events, ChecksSizes)}
    seen = (event for event in each(events, FakeDiffered) if not event.doubtful or event.call.op.name in checks_sizes)
    # A fake that raises on the example stops the compile, which has a finding of its own.
    broken = {event.call.op.name for event in each(events, FakeRaised) if event.call.variation.kind is Varied.NOTHING}
    raised = (
        event for event in each(events, FakeRaised) if not event.is_deliberate and event.call.op.name not in broken
    )
    return one_for_each_op([*map(_verdict, seen), *map(_for_raised, raised)])


def _for_raised(raised: FakeRaised) -> Verdict:
    return on_op(
        RULE,
        raised.call,
        problem="has a fake that raises for a call that the kernel takes",
        observed=f"The fake raises {raised.error}.",
        remedy="Make the fake take what the kernel does. If neither should, refuse it in both with `torch._check`.",
        script=_SCRIPT,
        caveat="Compiling such a call fails; it gives no wrong result.",
        at=raised.call.op.fake,
    )


def _verdict(seen: FakeDiffered) -> Verdict:
    return on_op(
        RULE,
        seen.call,
        problem=f"has a fake that gets the {seen.aspect} of {seen.output} wrong",
        observed=f"The fake gives {seen.fake}, and the kernel {seen.real}.",
        remedy=_remedy(seen),
        script=_SCRIPT,
        caveat=_UNEQUAL if seen.doubtful else None,
        at=seen.call.op.fake,
    )


def _remedy(seen: FakeDiffered) -> str:
    if not seen.real_layout:
        return "Make the fake return what the kernel does, in the same order."
    remedy = f"Make the fake return what the kernel does: here {seen.real_layout}."
    if seen.aspect == "strides" and seen.real_layout.endswith("contiguous"):
        return f"{remedy} `x.new_empty(x.shape)` is always contiguous, whereas `empty_like(x)` keeps the layout of `x`."
    return remedy
