from collections.abc import Iterator, Sequence

from ...model.events import Event, each
from ...model.phrases import amount_of_memory, as_tuple, counted, joined
from ...model.report import Cost, Finding, Severity
from ...model.timings import Copied, LeftUnwritten
from ..paths import placed
from ..rule import Family, Rule
from .budget import Budget

_NEGATE = """
        import numpy
        import torch
        import compilecheck

        @compilecheck.custom_op("example::negate", mutates_args={written})
        def negate(x: torch.Tensor, out: torch.Tensor) -> None:
            numpy.negative(x.numpy(), out=out.numpy())

        def fn(x):
            out = torch.empty_like(x)
            negate(x, out)
            return out
    """

RULE = Rule(
    id="overdeclared-mutation",
    family=Family.COST,
    summary="A custom op declares that it writes an argument, and was never seen to.",
    why="""
        The compiler must keep every other use of a written tensor on its own side of the call, may have to copy the
        tensor, and does not capture a CUDA graph that writes to its inputs. `mutates_args="unknown"` marks them all.

        The argument's bytes are compared before and after each call, also with other values and with each flag flipped.
        A kernel that restores what it wrote, or that writes only on inputs unlike these, looks the same.
    """,
    remedy="Declare only the arguments that the kernel can write. Read the kernel first: a missing one is far worse.",
    bad=_NEGATE.format(written='"unknown"'),
    good=_NEGATE.format(written='("out",)'),
    severity=Severity.WARNING,
)


def findings(events: Sequence[Event], budget: Budget) -> Iterator[Finding]:
    for event in each(events, LeftUnwritten):
        op, names = event.call.op, joined([f"`{name}`" for name in event.arguments])
        copies = (other for other in each(events, Copied) if other.call.op.name == op.name)
        seconds = sum(other.seconds for other in copies if other.argument in event.arguments and other.strides is None)
        change = (
            f"declare `mutates_args={as_tuple([name for name in op.mutates if name not in event.arguments])}`"
            if op.has_mutates_args
            else f"take the `(a!)` off {names} in its schema"
        )
        finding = Finding(
            RULE.id,
            RULE.severity,
            f"`{op.name}` declares that it writes {names}, and never does",
            f"If no input makes the kernel write there, {change}.",
            evidence=(
                f"{amount_of_memory(event.bytes)} stayed the same through {counted(event.trials, 'call')}.",
                f"It causes copies of at least {budget.share(seconds)}." if seconds else "It causes no copy here.",
            ),
            cost=Cost(seconds, op.name, event.bytes),
        )
        yield placed(finding, event.call, op.definition)
