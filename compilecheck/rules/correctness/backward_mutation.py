from collections.abc import Sequence

from ...model.audit import BackwardWrote
from ...model.events import Event, each
from ...model.report import Severity
from ..rule import Family, Rule
from .verdict import Verdict, on_op

_EXAMPLE = """
    import torch

    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 3

        @staticmethod
        def backward(ctx, grad):
            return {gradient}

    def fn(x):
        skip = x.sin()
        return Triple.apply(x) + skip

    def example_inputs():
        return (torch.randn(8, requires_grad=True),)
"""

RULE = Rule(
    id="backward-mutation",
    family=Family.CORRECTNESS,
    summary="A backward writes to its incoming gradient, or to a saved tensor that something else still needs.",
    why="""
        Autograd hands one tensor to both branches of a sum, and several nodes may have saved one tensor. A backward
        that reuses either changes the other's gradient, uncompiled too, and nothing raises.

        The target is run again with that backward on copies. It is an error if a gradient then changes, and otherwise a
        note.
    """,
    remedy="Write the result to a new tensor. Some libraries have an option for that, such as `in_place=False`.",
    bad=_EXAMPLE.format(gradient="grad.mul_(3)"),
    good=_EXAMPLE.format(gradient="grad * 3"),
)

_SCRIPT = """
function = sys.modules[{module!r}].{function}
as_it_is, backward = outcome(call, target, arguments(), 0), function.backward

def on_copies(ctx, *gradients):
    saved = [tensor if tensor is None else tensor.clone() for tensor in ctx.saved_tensors]
    stand_in = Context()
    vars(stand_in).update(vars(ctx), to_save=saved, needs_input_grad=ctx.needs_input_grad)
    return backward(stand_in, *(gradient if gradient is None else gradient.clone() for gradient in gradients))

function.backward = staticmethod(on_copies)
assert_same(as_it_is, outcome(call, target, arguments(), 0))
"""
_HARMLESS = "No gradient of this target changes. One would if the tensor were shared, or with `retain_graph=True`."


def verdicts(events: Sequence[Event]) -> list[Verdict]:
    return list(map(_verdict, each(events, BackwardWrote)))


def _verdict(seen: BackwardWrote) -> Verdict:
    op = seen.call.op
    finding = on_op(
        RULE,
        seen.call,
        problem=f"writes to {seen.argument}{', which something else still needs' * bool(seen.change)}",
        observed=f"Compared with a run on copies, {seen.change}." if seen.change else "Its bytes change.",
        remedy=RULE.remedy,
        script="",
        caveat=None if seen.change else _HARMLESS,
        severity=None if seen.change else Severity.NOTE,
    ).finding
    has_script = seen.change and "<locals>" not in op.name
    return Verdict(
        finding, _SCRIPT.format(module=op.module, function=op.whole_name) if has_script else "", (seen.inputs,)
    )
