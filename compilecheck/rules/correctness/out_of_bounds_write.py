from collections.abc import Sequence

from ...model.audit import Overran
from ...model.events import Event, each
from ...model.phrases import counted
from ...model.report import Finding
from ..rule import Family, Rule
from .verdict import Verdict, on_op, one_for_each_op, size_caveat

RULE = Rule(
    id="out-of-bounds-write",
    family=Family.CORRECTNESS,
    summary="A kernel writes outside a tensor.",
    why="""
        Allocators round sizes up, so a short overrun goes unnoticed until another tensor happens to lie there. The
        damage then shows somewhere else entirely.

        The kernel is run with a band of known bytes on each side of its arguments and of the tensors that it allocates.
    """,
    remedy="Mask or bound the last stores, or allocate as much as the kernel writes.",
    bad="""
        import ctypes
        import torch

        @torch.library.custom_op("example::blank", mutates_args=())
        def blank(x: torch.Tensor) -> torch.Tensor:
            out = x.new_empty(x.shape)
            ctypes.memset(out.data_ptr(), 0, (out.nbytes + 63) // 64 * 64)
            return out

        blank.register_fake(lambda x: x.new_empty(x.shape))

        def fn(x):
            return blank(x)
    """,
    good="""
        import ctypes
        import torch

        @torch.library.custom_op("example::blank", mutates_args=())
        def blank(x: torch.Tensor) -> torch.Tensor:
            out = x.new_empty(x.shape)
            ctypes.memset(out.data_ptr(), 0, out.nbytes)
            return out

        blank.register_fake(lambda x: x.new_empty(x.shape))

        def fn(x):
            return blank(x)
    """,
)

_SCRIPT = """
for byte in (0x00, 0xFF):
    bands = Bands(byte)
    bands.call(op, bands.around(arguments()))
    bands.assert_untouched()
"""


def verdicts(events: Sequence[Event]) -> list[Verdict]:
    seen = each(events, Overran)
    failures = [event.call for event in seen]
    return one_for_each_op(_verdict(event, size_caveat(event.call, failures, events)) for event in seen)


def blamed_for(events: Sequence[Event]) -> list[Finding]:
    """Return the out-of-bounds writes that also happen in a plain run of the example."""
    return [verdict.finding for verdict in verdicts(events) if verdict.on_example]


def _verdict(seen: Overran, caveat: str | None) -> Verdict:
    ends = ((seen.before, "before the start"), (seen.after, "past the end"))
    reach = " and ".join(f"{counted(count, 'element')} {end}" for count, end in ends if count)
    return on_op(
        RULE,
        seen.call,
        problem=f"writes outside {seen.tensor}",
        observed=f"The memory around {seen.tensor} ({seen.spelling}) should be untouched, but was written "
        f"{f'as far as {reach}' if reach else 'between its elements'}.",
        remedy="Bound the kernel's stores by the tensor's size, or allocate as much as it writes.",
        script=_SCRIPT,
        caveat=caveat,
        at=seen.store,
    )
