from collections.abc import Sequence

from ...model.audit import Unwritten
from ...model.events import Event, each
from ...model.kernels import Varied
from ...model.report import Severity
from ..rule import Family, Rule
from .verdict import Verdict, expression_for, on_op, one_for_each_op, size_caveat

RULE = Rule(
    id="uninitialized-output",
    family=Family.CORRECTNESS,
    summary="Part of a kernel's output is whatever its memory held before.",
    why="""
        Memory from `empty` is often zero, or last call's answer, in a small test. Compiled code reuses buffers
        differently, so the same kernel then returns garbage. The usual causes are a tail that fills no whole block,
        and a sum that starts from `empty`.

        The kernel is run with new memory filled by two different bytes. It is a warning if the part may be padding, and
        a note if it never reaches the target's result.
    """,
    remedy="Write every element, start sums from `zeros`, or raise for sizes that the kernel cannot take.",
    bad="""
        import torch

        @torch.library.custom_op("example::negate", mutates_args=())
        def negate(x: torch.Tensor) -> torch.Tensor:
            out, whole_blocks = x.new_empty(x.shape), x.numel() // 8 * 8
            out.view(-1)[:whole_blocks] = -x.reshape(-1)[:whole_blocks]
            return out

        negate.register_fake(lambda x: x.new_empty(x.shape))

        def fn(x):
            return negate(x)
    """,
    good="""
        import torch

        @torch.library.custom_op("example::negate", mutates_args=())
        def negate(x: torch.Tensor) -> torch.Tensor:
            out = x.new_empty(x.shape)
            out.view(-1)[:] = -x.reshape(-1)
            return out

        negate.register_fake(lambda x: x.new_empty(x.shape))

        def fn(x):
            return negate(x)
    """,
)

_SCRIPT = """
outputs = []
for byte in (0x00, 0xFF):
    bands = Bands(byte)
    args = bands.around(arguments()){refill}
    result = bands.call(op, args)
    outputs.append({output})
print("Comparing a run on memory full of zeros with one on memory full of NaN:")
assert_same(*outputs)
"""


def verdicts(events: Sequence[Event]) -> list[Verdict]:
    # A caller may well have an out-parameter filled by several calls.
    seen = [event for event in each(events, Unwritten) if event.reaches_result is not False or not event.is_argument]
    failures = [event.call for event in seen]
    return one_for_each_op(_verdict(event, size_caveat(event.call, failures, events)) for event in seen)


def _verdict(seen: Unwritten, caveat: str | None) -> Verdict:
    output = expression_for(seen.output)
    if seen.is_computed:
        problem = f"computes {seen.output} from memory that was never written"
        remedy = "Allocate what the kernel adds to, or reads, with `zeros` instead of `empty`."
    else:
        problem, remedy = f"leaves elements of {seen.output} unwritten", "Write every element."
        if seen.call.variation.kind is Varied.SHAPE:
            remedy = "Handle the last, partial block, or raise for sizes that the kernel cannot take."
    if seen.reaches_result is False:
        caveat = "The target's result does not depend on them."
    elif seen.may_be_padding:
        caveat = "They may be padding, but the target's result does depend on them."
    elif seen.reaches_result is None:
        caveat = caveat or "Whether the target's result depends on them could not be told."
    return on_op(
        RULE,
        seen.call,
        problem=problem,
        observed=f"New memory was filled with 0x00, then with 0xFF. In {seen.output}, {seen.detail}.",
        remedy=remedy,
        script=_SCRIPT.format(output=output, refill=f"\n    bands.fill({output})" if seen.is_argument else ""),
        caveat=caveat,
        severity=Severity.NOTE if seen.reaches_result is False else None,
    )
