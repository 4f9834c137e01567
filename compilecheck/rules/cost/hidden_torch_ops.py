from collections import Counter
from collections.abc import Iterator, Sequence

from ...model.events import Event, each
from ...model.phrases import counted, joined
from ...model.report import Cost, Finding, Severity
from ...model.timings import RanInside
from ..paths import placed
from ..rule import Family, Rule
from .budget import Budget

_MOST_NAMED = 6

RULE = Rule(
    id="hidden-torch-ops",
    family=Family.COST,
    summary="A custom op runs torch operations that the compiler could have fused.",
    why="""
        The compiler never looks inside an op. Arithmetic and casts around the launch run one by one, each with its own
        allocation and its own pass over memory, exactly as they do uncompiled.

        An op is reported when a call of it runs two or more elementwise operations, casts or reductions, and they take
        2% of the compiled call. Allocations, views, `contiguous()` and matrix products do not count. The amount is
        what they take now, so it is the most that fusing them could save.
    """,
    remedy="Keep only the launch in the op, and move the rest into a plain function that calls it.",
    bad="""
        import torch
        import compilecheck

        @compilecheck.custom_op("example::gated_scan", mutates_args=())
        def gated_scan(x: torch.Tensor) -> torch.Tensor:
            gated = x * torch.sigmoid(x) + 1
            return torch.from_numpy(gated.numpy().cumsum(-1))

        gated_scan.register_fake(lambda x: x.new_empty(x.shape))

        def fn(x):
            return gated_scan(x)
    """,
    good="""
        import torch
        import compilecheck

        @compilecheck.custom_op("example::scan", mutates_args=())
        def scan(x: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(x.numpy().cumsum(-1))

        scan.register_fake(lambda x: x.new_empty(x.shape))

        def fn(x):
            return scan(x * torch.sigmoid(x) + 1)
    """,
    severity=Severity.WARNING,
)


def findings(events: Sequence[Event], budget: Budget) -> Iterator[Finding]:
    for inside in each(events, RanInside):
        counts, seconds = Counter(inside.operations), min(inside.seconds, budget.seconds)
        if counts.total() < 2 * inside.calls or not budget.matters(seconds):
            continue
        named = [f"{count:,} `{name}`" for name, count in counts.most_common(_MOST_NAMED)]
        finding = Finding(
            RULE.id,
            RULE.severity,
            f"`{inside.call.op.name}` hides {counts.total():,} torch operations from the compiler",
            RULE.remedy,
            evidence=(
                f"In {counted(inside.calls, 'call')} it runs {joined(named + ['more'] * (len(counts) > len(named)))}.",
                f"They take {budget.share(seconds)}.",
            ),
            cost=Cost(seconds, inside.call.op.name),
        )
        yield placed(finding, inside.call, inside.call.op.definition)
