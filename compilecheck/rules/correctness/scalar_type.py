from collections.abc import Sequence

from ...model.audit import ScalarTypeMattered
from ...model.code import Owner
from ...model.events import BackendRaised, Differed, Event, TargetLoaded, each, last
from ...model.phrases import joined
from ...model.report import Finding, Location
from ..paths import call_path, location_in
from ..rule import Family, Rule
from .verdict import Verdict

_EXAMPLE = """
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def decay_kernel(x, out, rate, steps, BLOCK: tl.constexpr):
        state = tl.load(x + tl.arange(0, BLOCK))
        for _ in range(steps):
            state *= {rate}
        tl.store(out + tl.arange(0, BLOCK), state)

    def fn(x):
        x, out = x.contiguous(), x.new_empty(64)
        assert x.shape == (64,)
        decay_kernel[(1,)](x, out, 0.9, 5, BLOCK=64)
        return out

    def example_inputs():
        return (torch.randn(64, device="cuda"),)
"""

RULE = Rule(
    id="scalar-type",
    family=Family.CORRECTNESS,
    summary="A Python number reaches a Triton kernel in another type under inductor than uncompiled.",
    why="""
        Triton passes a Python float as fp32. Inductor, in newer releases of torch, passes it as fp64, and whatever it
        is multiplied with becomes fp64 too. The kernel then fails to compile, or computes something else.

        The target is compiled again with that kernel's floats as fp32, and is right that way.
    """,
    remedy="Cast the number in the kernel, as in `tl.cast(rate, tl.float32)`, or adapt the library that has it.",
    bad=_EXAMPLE.format(rate="rate"),
    good=_EXAMPLE.format(rate="tl.cast(rate, tl.float32)"),
)


def verdicts(events: Sequence[Event]) -> list[Verdict]:
    return [Verdict(_finding(seen, events), "", ()) for seen in each(events, ScalarTypeMattered)]


def _finding(seen: ScalarTypeMattered, events: Sequence[Event]) -> Finding:
    kernel, loaded, raised = seen.kernel, last(events, TargetLoaded), last(events, BackendRaised)
    library, first = kernel.package if kernel.owner is Owner.LIBRARY else None, seen.parameters[0]
    remedy = f"Begin the kernel with `{first} = tl.cast({first}, tl.float32)`."
    if library:
        remedy = f'Call `compilecheck.adapt("{library}")` before you compile. Its kernels then get fp32 floats.'
    differed = next((event for event in each(events, Differed) if event.backend == "inductor"), None)
    symptom = f"{differed.what} differs: {differed.detail}" if differed else "the kernel fails to compile or run"
    return Finding(
        RULE.id,
        RULE.severity,
        f"inductor passes {joined([f'`{name}`' for name in seen.parameters])} to `{kernel.function}` as fp64, "
        "where Triton passes fp32",
        remedy,
        location_in(seen.stack, loaded.definition if loaded else None) if library else Location.of(kernel),
        library,
        call_path=call_path((*seen.stack, kernel)),
        backend="inductor",
        torch_error=raised.failure.traceback if raised else None,
        evidence=(f"With fp64, {symptom}. With fp32, it compiles and is right.",),
        adapt=library,
    )
