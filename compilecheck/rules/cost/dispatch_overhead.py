from collections.abc import Iterator, Sequence

from ...model.events import Event, each
from ...model.phrases import counted, duration
from ...model.report import Cost, Finding, Severity
from ...model.timings import Dispatched, Wrapper
from ..paths import placed
from ..rule import Family, Rule
from .budget import Budget

_CHAIN = """
        import torch{imports}

        @{wrapper}("example::negate", mutates_args=())
        def negate(x: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(-x.numpy())

        negate.register_fake(lambda x: torch.empty_like(x))

        def fn(x):
            for _ in range(20):
                x = negate(x)
            return x
    """

RULE = Rule(
    id="dispatch-overhead",
    family=Family.COST,
    summary="Getting to an op's kernel takes a noticeable share of the call.",
    why="""
        `torch.library.custom_op` runs several layers of Python around each call, compiled or not. A kernel that takes
        a few microseconds to launch can cost many times that through it.

        One stopwatch goes around the op and one around its kernel, while the compiled target runs. The difference,
        times the number of calls, is reported once it reaches 2% of the call. On a GPU, time that the host spends while
        the GPU is still busy does not count. Ops from `torch.library.Library` or from C++ are not measured.
    """,
    remedy="""
        Use `compilecheck.custom_op`, which takes the same arguments. `compilecheck fix TARGET --cost` makes that change
        and proves it. Under CUDA graphs a replay skips dispatch altogether.
    """,
    bad=_CHAIN.format(imports="", wrapper="torch.library.custom_op"),
    good=_CHAIN.format(imports="\n        import compilecheck", wrapper="compilecheck.custom_op"),
    severity=Severity.WARNING,
)

_REMEDIES = {
    Wrapper.TORCH: "Use `compilecheck.custom_op` in place of `torch.library.custom_op`; it takes the same arguments.",
    Wrapper.TORCH_WITH_RARE_TYPES: (
        "Its schema has no tensor, an aliased result or a type that the fast path of `compilecheck.custom_op` lacks. "
        "Simplify that and use `compilecheck.custom_op`, or register the op with `torch.library.Library`."
    ),
    Wrapper.OURS_ON_THE_SLOW_PATH: (
        "compilecheck's fast path is off in this process. It needs a C++ compiler and Python's headers, and "
        "`COMPILECHECK_FAST_PATH=0` must not be set."
    ),
}


def findings(events: Sequence[Event], budget: Budget) -> Iterator[Finding]:
    measured = each(events, Dispatched)
    total = sum(dispatch.calls * dispatch.seconds_each for dispatch in measured)
    # Many ops that are each negligible can add up, and one change of habit fixes them all.
    if not budget.matters(budget.exposed(total)):
        return
    for dispatch in measured:
        seconds = dispatch.calls * dispatch.seconds_each * budget.exposed(total) / total
        if not budget.matters(seconds * len(measured)):
            continue
        evidence = [
            f"{counted(dispatch.calls, 'call')}, each with {duration(dispatch.seconds_each)} of dispatch around "
            f"{duration(dispatch.kernel_seconds_each)} in its function."
        ]
        if budget.gpu_seconds and budget.exposed(total) < total:
            evidence.append(f"The rest is hidden behind {duration(budget.gpu_seconds)} of work on the GPU.")
        finding = Finding(
            RULE.id,
            RULE.severity,
            f"`{dispatch.call.op.name}` spends {budget.share(seconds)}, in dispatch",
            _REMEDIES[dispatch.wrapper],
            evidence=tuple(evidence),
            fixable=dispatch.wrapper is Wrapper.TORCH,
            cost=Cost(seconds, dispatch.call.op.name),
        )
        yield placed(finding, dispatch.call, dispatch.call.op.definition)
