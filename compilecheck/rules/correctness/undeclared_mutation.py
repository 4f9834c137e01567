from collections.abc import Sequence

from ...model.audit import KernelKind, Mutated, Op
from ...model.events import Event, each
from ...model.phrases import as_tuple
from ..rule import Family, Rule, Strategy
from .verdict import Verdict, expression_for, on_op, one_for_each_op

RULE = Rule(
    id="undeclared-mutation",
    family=Family.CORRECTNESS,
    strategies=(Strategy.DECLARE_WRITES,),
    summary="A custom op writes to an argument that its schema does not mark as written.",
    why="""
        The compiler takes such an op for a pure function. It may drop the call, move it past other reads of the
        argument, or hand it a temporary copy. A write through a raw pointer does not even bump the tensor's version.

        Each argument's bytes are compared before and after a call, also with other values and with each flag flipped.
    """,
    remedy="List the argument in `mutates_args`, or mark it `Tensor(a!)` in a schema.",
    bad="""
        import torch

        @torch.library.custom_op("example::clipped_sum", mutates_args=())
        def clipped_sum(x: torch.Tensor) -> torch.Tensor:
            return x.clamp_(min=0).sum()

        clipped_sum.register_fake(lambda x: x.new_empty(()))

        def fn(x):
            return clipped_sum(x * 2)
    """,
    good="""
        import torch

        @torch.library.custom_op("example::clipped_sum", mutates_args=("x",))
        def clipped_sum(x: torch.Tensor) -> torch.Tensor:
            return x.clamp_(min=0).sum()

        clipped_sum.register_fake(lambda x: x.new_empty(()))

        def fn(x):
            return clipped_sum(x * 2)
    """,
)

_STALE_GRAPHS = (
    "torch's caches know an op only by name and would go on serving the old graph, so also delete inductor's cache "
    "folder or change `torch.compiler.config.cache_key_tag`."
)
_SCRIPT = """
args, before = arguments(), arguments()
op(**args)
declared = [arg.name for arg in op._schema.arguments if arg.alias_info and arg.alias_info.is_write]
if {name!r} not in declared:
    torch.testing.assert_close({after}, {before}, rtol=0, atol=0, equal_nan=True)
"""

_FORWARD_SCRIPT = """
args = arguments()
before = args[{name!r}]
args[{name!r}] = given = before.clone()
op(**args)
assert given._version or torch.equal(given, before), "it was written, and autograd was not told"
"""


def verdicts(events: Sequence[Event]) -> list[Verdict]:
    seen = each(events, Mutated)
    return one_for_each_op(
        _verdict(event, [other for other in seen if other.call.op == event.call.op]) for event in seen
    )


def _verdict(seen: Mutated, of_op: list[Mutated]) -> Verdict:
    if seen.call.op.kind is KernelKind.FORWARD:
        return _for_forward(seen)
    call, written = seen.call, {event.argument.parameter for event in of_op}
    undeclared = [arg.name for arg in call.arguments if arg.name in written]
    return on_op(
        RULE,
        call,
        problem=f"writes to {' and '.join(f'`{name}`' for name in undeclared)} without declaring it",
        observed=f"{seen.argument} should be the same afterwards, but {seen.detail}.",
        remedy=_remedy(
            call.op, undeclared, [arg.name for arg in call.arguments if arg.name in {*written, *call.op.mutates}]
        ),
        script=_SCRIPT.format(
            name=seen.argument.parameter,
            after=expression_for(seen.argument),
            before=expression_for(seen.argument, arguments="before"),
        ),
    )


def _for_forward(seen: Mutated) -> Verdict:
    name = seen.argument.parameter
    return on_op(
        RULE,
        seen.call,
        problem=f"writes to {seen.argument} without `mark_dirty`",
        observed=f"After the call, in {seen.argument}, {seen.detail}.",
        remedy=f"Work on a clone, or call `ctx.mark_dirty({name})` and return it.",
        script=_FORWARD_SCRIPT.format(name=name),
        caveat="It is harmless for as long as nothing else reads that tensor, or has saved it for its backward.",
    )


def _remedy(op: Op, undeclared: list[str], written: list[str]) -> str:
    marks = (f"`Tensor({chr(ord('a') + written.index(name) % 26)}!) {name}`" for name in undeclared)
    change = (
        f"Declare `mutates_args={as_tuple(written)}`"
        if op.has_mutates_args
        else f"Write {' and '.join(marks)} in its schema"
    )
    return f"{change}, or let the kernel work on a clone. {_STALE_GRAPHS}"
