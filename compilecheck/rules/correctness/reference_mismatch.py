from collections.abc import Sequence

from ...model.audit import ReferenceDiffered
from ...model.events import Event, TargetLoaded, each, last
from ...model.kernels import Varied
from ...model.report import Finding
from ..paths import location_in
from ..rule import Family, Rule
from .verdict import Verdict

_EXAMPLE = """
    import torch

    def fn(x):
        powers = {powers}
        return powers / powers.sum(-1, keepdim=True)

    def reference(x):
        return x.softmax(-1)

    def example_inputs():
        return (torch.randn(8, 8),)
"""

RULE = Rule(
    id="reference-mismatch",
    family=Family.CORRECTNESS,
    summary="The target differs from the plain implementation that `--reference` names.",
    why="""
        The other checks find where a kernel disagrees with itself. Only a reference says what it should compute.

        Outputs and gradients are compared on the example and on each of the audit's variations. A difference counts
        only if it also holds against the reference in a wider dtype. The input is then cut down while it still shows.
    """,
    remedy="Correct the kernel, or have it raise for inputs that it is not meant for.",
    bad=_EXAMPLE.format(powers="x.exp()"),
    good=_EXAMPLE.format(powers="(x - x.amax(-1, keepdim=True)).exp()"),
)

_SCRIPT = """
def results(function):
    args = arguments()
    outputs = tensors_in(call(function, args))
    roots = [output for output in outputs if output.requires_grad]
    if roots:
        torch.autograd.backward(roots, weights_for(roots))
    return [output.detach() for output in outputs] + [arg.grad for arg in tensors_in(args) if arg.grad is not None]

assert_same(results(target), results({reference}))
"""


def verdicts(events: Sequence[Event]) -> list[Verdict]:
    return [_verdict(seen, last(events, TargetLoaded)) for seen in each(events, ReferenceDiffered)[:1]]


def _verdict(seen: ReferenceDiffered, loaded: TargetLoaded | None) -> Verdict:
    is_example = seen.variation.kind is Varied.NOTHING
    arguments = ", ".join(f"{argument.name}={argument.spelling}" for argument in seen.inputs)
    finding = Finding(
        RULE.id,
        RULE.severity,
        f"{seen.what} is not what `{seen.reference}` gives: {seen.detail}",
        RULE.remedy,
        location_in((), loaded.definition if loaded else None),
        evidence=(
            "It shows on the example inputs." if is_example else f"It shows with {seen.variation.description}.",
            f"The {'smallest failing input that was found' if seen.is_shrunk else 'failing input'} is `{arguments}`.",
        ),
    )
    return Verdict(finding, _SCRIPT.format(reference=seen.source), (seen.inputs,), on_example=is_example)
