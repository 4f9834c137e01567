from collections.abc import Sequence

from ...model.audit import GradientDiffered, GradientLayoutMattered
from ...model.events import Event, each
from ..rule import Family, Rule
from .verdict import Verdict, expression_for, on_op, one_for_each_op

RULE = Rule(
    id="wrong-gradient",
    family=Family.CORRECTNESS,
    summary="A kernel's backward is not the derivative of its forward.",
    why="""
        Compiled and uncompiled runs share the backward, so they agree, and the model merely trains worse.

        The backward is compared with finite differences at three step sizes, and with itself for an incoming gradient
        that is not contiguous. That goes for custom ops and for `autograd.Function`s. A straight-through,
        reversed or absent gradient may be deliberate, and is a warning.
    """,
    remedy="Correct the formula, and make the incoming gradient contiguous before a kernel reads it.",
    bad="""
        import torch

        @torch.library.custom_op("example::cube", mutates_args=())
        def cube(x: torch.Tensor) -> torch.Tensor:
            return x**3

        def keep_input(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        cube.register_fake(lambda x: torch.empty_like(x))
        cube.register_autograd(lambda ctx, grad: grad * ctx.saved_tensors[0] ** 2, setup_context=keep_input)

        def fn(x):
            return cube(x)

        def example_inputs():
            return (torch.linspace(-3, 3, 8, requires_grad=True),)
    """,
    good="""
        import torch

        @torch.library.custom_op("example::cube", mutates_args=())
        def cube(x: torch.Tensor) -> torch.Tensor:
            return x**3

        def keep_input(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        cube.register_fake(lambda x: torch.empty_like(x))
        cube.register_autograd(lambda ctx, grad: grad * 3 * ctx.saved_tensors[0] ** 2, setup_context=keep_input)

        def fn(x):
            return cube(x)

        def example_inputs():
            return (torch.linspace(-3, 3, 8, requires_grad=True),)
    """,
)

_SLOPE = """
def weighted_sum(step):
    args = arguments()
    {argument}.data[{index}] += step
    outputs = [output.nan_to_num(0, 0, 0) for output in differentiable(op, args, {outputs})]
    return args, sum((output.double() * weight).sum() for output, weight in zip(outputs, weights_for(outputs)))

args, total = weighted_sum(0)
total.backward()
given = 0.0 if {argument}.grad is None else {argument}.grad[{index}].item()
measured = (weighted_sum({step!r})[1] - weighted_sum(-{step!r})[1]).item() / (2 * {step!r})
assert abs(given - measured) <= {allowed!r}, f"the backward gives {{given}}, and the slope is {{measured}}"
"""
_LAYOUT = """
def sliced(weight):
    return torch.stack([weight, -weight], -1)[..., 0]

def transposed(weight):
    return weight.mT.contiguous().mT if weight.dim() > 1 else weight

def expanded(weight):
    return weight.as_strided(weight.shape, [0] * weight.dim())

gradients = []
for lay_out in (torch.clone, torch.clone, lambda weight: expanded(weight).contiguous(), sliced, transposed, expanded):
    args = arguments()
    outputs = differentiable(op, args, {outputs})
    torch.autograd.backward(outputs, [lay_out(weight) for weight in weights_for(outputs)])
    gradients.append({argument}.grad)
assert_same(gradients[3:], gradients[:3])
"""
_SUBSTITUTE = "It may be deliberate, as a straight-through, reversed or stopped gradient is."


def verdicts(events: Sequence[Event]) -> list[Verdict]:
    slopes = each(events, GradientDiffered)
    layouts = (seen for seen in each(events, GradientLayoutMattered) if not seen.is_launch)
    return one_for_each_op([*map(_for_slope, slopes), *(for_layout(RULE, seen) for seen in layouts)])


def _for_slope(seen: GradientDiffered) -> Verdict:
    place = f"element {list(seen.index)} of {seen.argument}" if seen.index else seen.argument
    return on_op(
        RULE,
        seen.call,
        problem=f"has a backward that is not the derivative by {seen.argument}",
        observed=f"Moving {place} by {seen.step:.2g} changes a weighted sum of the outputs with a slope of "
        f"{seen.measured:.4g}, and the backward says {seen.given:.4g}. They disagree at "
        f"{seen.wrong} of {seen.sampled} elements tried.",
        remedy="Correct the backward's formula, and what the forward saves for it.",
        script=_SLOPE.format(
            argument=expression_for(seen.argument),
            outputs=seen.outputs,
            index=seen.index,
            step=float(f"{seen.step:.3g}"),
            allowed=float(f"{abs(seen.given - seen.measured) / 2:.3g}"),
        ),
        caveat=_SUBSTITUTE if seen.is_substitute else None,
        at=seen.call.op.backward,
    )


def for_layout(rule: Rule, seen: GradientLayoutMattered) -> Verdict:
    return on_op(
        rule,
        seen.call,
        problem="has a backward that ignores the strides of its incoming gradient",
        observed=f"With that gradient in another layout, in the gradient of {seen.argument}, {seen.detail}.",
        remedy="Begin the backward with `grad = grad.contiguous()`. After a `sum()`, for one, it arrives expanded.",
        script=_LAYOUT.format(argument=expression_for(seen.argument), outputs=seen.outputs),
        at=seen.call.op.backward,
    )
