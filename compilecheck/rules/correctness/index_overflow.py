from collections.abc import Sequence

from ...model.audit import OffsetWraps
from ...model.code import Owner
from ...model.events import Event, each
from ...model.report import Finding, Location, Severity
from ..paths import call_path, location_in
from ..rule import Family, Rule
from .verdict import Verdict

_EXAMPLE = """
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def first_kernel(x, out, row_stride):
        row = {row}
        tl.store(out + row, tl.load(x + row * row_stride))

    def fn(x):
        out = x.new_empty(len(x))
        first_kernel[(len(x),)](x, out, x.stride(0))
        return out

    def example_inputs():
        return (torch.randn(8, 64, device="cuda" if torch.cuda.is_available() else "cpu"),)
"""

RULE = Rule(
    id="index-overflow",
    family=Family.CORRECTNESS,
    severity=Severity.WARNING,
    summary="A Triton kernel computes an offset in 32 bits, which wraps for a large tensor.",
    why="""
        A program's id has 32 bits, and so has a size or a stride below 2^31. Their product wraps once a tensor has more
        than 2^31 elements, as the logits of a long batch do, and the kernel then reads or writes other memory.

        Nothing that large is allocated. The kernel's source is followed with the arguments of a real launch. A product
        with a constant block size, as in most kernels for flat tensors, is only a note.
    """,
    remedy="Widen the id before it is multiplied: `tl.program_id(0).to(tl.int64)`.",
    bad=_EXAMPLE.format(row="tl.program_id(0)"),
    good=_EXAMPLE.format(row="tl.program_id(0).to(tl.int64)"),
)

_GENERATED = (
    "Split a tensor before it reaches {smallest}. The kernel's source is generated, so ask the authors of {library} "
    "for 64-bit offsets."
)


def verdicts(events: Sequence[Event]) -> list[Verdict]:
    return [
        Verdict(_finding(seen), "", ()) for seen in {seen.line: seen for seen in each(events, OffsetWraps)}.values()
    ]


def _finding(seen: OffsetWraps) -> Finding:
    line, is_users = seen.line, seen.line.owner is Owner.USER
    library, remedy = None if is_users else line.package, RULE.remedy
    if line.owner is Owner.GENERATED:
        library = next((frame.package for frame in seen.stack if frame.owner is Owner.LIBRARY), None)
        remedy = _GENERATED.format(smallest=seen.smallest, library=library or "its generator")
    return Finding(
        RULE.id,
        Severity.NOTE if seen.is_flat else RULE.severity,
        f"`{line.function}` computes an offset into `{seen.parameter}` in 32 bits, which wraps from {seen.smallest} on",
        remedy,
        Location.of(line) if is_users else location_in(seen.stack),
        library,
        call_path=call_path((*seen.stack, line)),
        evidence=(f"For {seen.example}, a 32-bit product of the program's id on line {line.line} spans the tensor.",),
    )
