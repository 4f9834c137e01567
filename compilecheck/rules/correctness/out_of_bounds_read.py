from collections.abc import Sequence

from ...model.audit import Examined, Overran, ReadOutside
from ...model.events import Event, each
from ..rule import Family, Rule
from .verdict import Verdict, expression_for, on_op, one_for_each_op, size_caveat

_EXAMPLE = """
    import ctypes
    import torch

    @torch.library.custom_op("example::total", mutates_args=())
    def total(x: torch.Tensor) -> torch.Tensor:
        x = x.float().contiguous()
        return torch.tensor(sum((ctypes.c_float * {count}).from_address(x.data_ptr())))

    total.register_fake(lambda x: x.new_empty((), dtype=torch.float32))

    def fn(x):
        return total(x)
"""

RULE = Rule(
    id="out-of-bounds-read",
    family=Family.CORRECTNESS,
    summary="A kernel reads outside its tensors, and its result depends on what is there.",
    why="""
        The memory behind a small tensor is often zero, so a sum over a whole block looks right in a test. Later another
        tensor lies there.

        The kernel is run twice, with other bytes on each side of its arguments. A read that leaves the result as it is
        does not show.
    """,
    remedy="Mask or bound the loads at the end of the tensor, or raise for sizes that the kernel cannot take.",
    bad=_EXAMPLE.format(count="((x.numel() + 15) // 16 * 16)"),
    good=_EXAMPLE.format(count="x.numel()"),
)

_SCRIPT = """
outputs = []
for byte in (0x00, 0xFF):
    bands = Bands(byte)
    args = bands.around(arguments())
    result = bands.call(op, args)
    outputs.append({output})
print("Comparing a run between zeros with one between NaN:")
assert_same(*outputs)
"""


def verdicts(events: Sequence[Event]) -> list[Verdict]:
    seen = each(events, ReadOutside)
    failures = [event.call for event in seen]
    failed = {(call.op.name, call.variation) for call in (*failures, *(event.call for event in each(events, Overran)))}
    passed = {(run.op, run.variation.size) for run in each(events, Examined) if (run.op, run.variation) not in failed}
    # If the kernel takes another value of the size that changed, then its arguments do still fit each other.
    fitting = (
        event
        for event in seen
        if not event.may_not_fit
        or (event.call.variation.size and (event.call.op.name, event.call.variation.size) in passed)
    )
    return one_for_each_op(_verdict(event, size_caveat(event.call, failures, events)) for event in fitting)


def _verdict(seen: ReadOutside, caveat: str | None) -> Verdict:
    return on_op(
        RULE,
        seen.call,
        problem="reads outside its arguments",
        observed=f"The memory around them was filled with 0x00, then with 0xFF. In {seen.output}, {seen.detail}.",
        remedy="Mask the loads at the end of the tensor.",
        script=_SCRIPT.format(output=expression_for(seen.output)),
        caveat=caveat,
        at=seen.load,
    )
