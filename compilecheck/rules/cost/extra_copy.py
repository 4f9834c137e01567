from collections.abc import Iterator, Sequence

from ...model.events import Event, each
from ...model.phrases import amount_of_memory, counted
from ...model.report import Cost, Finding, Severity
from ...model.timings import Copied, LeftUnwritten
from ..paths import placed
from ..rule import Family, Rule
from .budget import Budget

_STEP = """
        import torch
        import compilecheck

        @compilecheck.custom_op("example::store", mutates_args=("cache",))
        def store(cache: torch.Tensor, row: torch.Tensor) -> None:
            cache.numpy()[0] = row.numpy()

        def fn(cache, row):
            {body}

        def example_inputs():
            return torch.randn(1024, 1024), torch.randn(1024)
    """

RULE = Rule(
    id="extra-copy",
    family=Family.COST,
    summary="Inductor copies an argument of a custom op, where the uncompiled code does not.",
    why="""
        The compiler first rewrites each mutating op to work on a copy, and then takes the copy out again where it can
        prove that safe. Where it cannot, a whole cache or workspace is copied in, and often back, on every call. It
        also copies an argument whose strides are not the ones that the op's tags ask for.

        The copies are read from inductor's schedule, less those that the uncompiled target makes itself. Their time is
        that of a dense copy of as many bytes, the fastest kind.
        Below 2% of the call, the finding is a note.
    """,
    remedy="""
        For a written argument, do not keep its old values, or another view of them, in use past the call. For strides,
        produce the tensor in the layout that the op wants, or let the kernel take any and tag it `flexible_layout`.
    """,
    bad=_STEP.format(
        body="evicted = cache[0].clone()\n            store(cache, row)\n            return evicted @ cache"
    ),
    good=_STEP.format(body="scores = cache[0] @ cache\n            store(cache, row)\n            return scores"),
    severity=Severity.WARNING,
)


def findings(events: Sequence[Event], budget: Budget) -> Iterator[Finding]:
    for copied in each(events, Copied):
        name, argument = copied.call.op.name, f"`{copied.argument}`"
        if copied.strides is not None:
            why = f"to give it the strides {copied.strides}"
            remedy = (
                f"Produce {argument} in that layout. If the kernel can take any strides, tag the op "
                "`torch.Tag.flexible_layout` instead."
            )
        elif copied.is_written:
            why = "since it could not let the op write in place"
            remedy = (
                f"Something still needs the old values of {argument} after the call: a clone or a slice of it, another "
                "argument in the same memory, or the backward pass. Use them before the call."
            )
        else:
            why, remedy = "to give it memory of its own", f"Pass {argument} as a whole tensor, rather than as a view."
        if any(
            other.call.op.name == name and copied.argument in other.arguments for other in each(events, LeftUnwritten)
        ):
            remedy = f"Stop declaring that the op writes {argument}: it was never seen to."
        again = ", in and back out" if copied.is_copied_back else ""
        finding = Finding(
            RULE.id,
            budget.severity(copied.seconds),
            f"`{name}` has its {argument} copied by inductor, {why}",
            remedy,
            evidence=(
                f"{counted(copied.copies, 'copy', 'copies')}{again}, of {amount_of_memory(copied.bytes)} in all: "
                f"at least {budget.share(copied.seconds)}.",
            ),
            cost=Cost(copied.seconds, name, copied.bytes),
        )
        yield placed(finding, copied.call)
