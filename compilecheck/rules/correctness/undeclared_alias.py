from collections.abc import Sequence

from ...model.audit import Aliased
from ...model.events import Event, each
from ...model.kernels import Sharing
from ..rule import Family, Rule
from .verdict import Verdict, on_op, one_for_each_op

RULE = Rule(
    id="undeclared-alias",
    family=Family.CORRECTNESS,
    summary="A custom op returns memory that belongs to an argument, another output or an earlier call.",
    why="""
        The compiler takes each output for a new tensor of its own. Inductor computes in place in it and reuses it
        for later results, and so overwrites whatever else lives there.

        It often happens only for some inputs: `contiguous()`, `to()` and `reshape()` copy only when they must.
    """,
    remedy="Return new tensors. An op that works in place should declare the write, and return nothing.",
    bad="""
        import torch

        torch.library.define("example::packed", "(Tensor x) -> Tensor")
        torch.library.impl("example::packed", "cpu", lambda x: x.contiguous())
        torch.library.register_fake("example::packed", lambda x: x.new_empty(x.shape))

        def fn(x):
            return torch.ops.example.packed(x) + 1
    """,
    good="""
        import torch

        torch.library.define("example::packed", "(Tensor x) -> Tensor")
        torch.library.impl("example::packed", "cpu", lambda x: x.new_empty(x.shape).copy_(x))
        torch.library.register_fake("example::packed", lambda x: x.new_empty(x.shape))

        def fn(x):
            return torch.ops.example.packed(x) + 1
    """,
)

_SCRIPT = """
args = arguments()
first, second = op(**args), op(**arguments())
owners = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(args)}
for output in tensors_in([first, second]):
    assert output.untyped_storage().data_ptr() not in owners, "an output is not a tensor of its own"
    owners.add(output.untyped_storage().data_ptr())
"""
_REMEDIES = {
    Sharing.INPUT: "Return a clone in this case. If the op works in place, declare the write and return nothing.",
    Sharing.OUTPUT: "Allocate each output by itself, or return the one buffer and split it outside the op.",
    Sharing.EARLIER_CALL: "Allocate the output on each call, or take the buffer as an argument that the op writes.",
}


def verdicts(events: Sequence[Event]) -> list[Verdict]:
    return one_for_each_op(map(_verdict, each(events, Aliased)))


def _verdict(seen: Aliased) -> Verdict:
    alias, other = seen.alias, seen.alias.other or "an argument or another output"
    if alias.sharing is Sharing.EARLIER_CALL:
        problem, observed = "returns the same memory on each call", "two calls gave it one address"
    else:
        problem, observed = f"returns the memory of {other}", f"it shares its storage with {other}"
    return on_op(
        RULE,
        seen.call,
        problem=problem,
        observed=f"By the schema {alias.output} is a new tensor, but {observed}.",
        remedy=_REMEDIES[alias.sharing],
        script=_SCRIPT,
    )
