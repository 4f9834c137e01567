from ...model.breaks import ErrorKind, Role
from ..rule import Family, Rule, Strategy
from .kind import BreakKind
from .site import Site

RULE = Rule(
    id="compiler-disable",
    family=Family.BREAKS,
    strategies=(Strategy.REMOVE_DISABLE,),
    summary="The traced code calls a function under `torch.compiler.disable`.",
    why="""
        `disable` does not make a function opaque inside the graph. It ends the graph, runs the function
        and starts another, and under `fullgraph=True` that is an error.
    """,
    remedy="""
        Remove it. If the function then breaks the graph, make it a custom op, which is opaque without a
        break. What the function hides is reported beside this finding.
    """,
    bad="""
        import torch

        @torch.compiler.disable
        def total(x):
            return x.double().sum(-1).float()

        def fn(x):
            return total(x.exp())
    """,
    good="""
        def total(x):
            return x.double().sum(-1).float()

        def fn(x):
            return total(x.exp())
    """,
)


def _matches(site: Site) -> bool:
    callees = (site.callee, site.found.innermost.callee)
    disabled = any(callee and callee.role is Role.DISABLED for callee in callees)
    return disabled or site.found.error_kind is ErrorKind.DISABLED


def _remedy(site: Site) -> str:
    name = f"`{site.disabled.function}`" if site.disabled else "the function"
    return f"Remove `torch.compiler.disable` from {name}, or make it a custom op if it has to stay opaque."


KIND = BreakKind(
    RULE,
    describe=lambda site: (
        "goes through `torch.compiler.disable`, which ends the graph instead of hiding the call in it"
    ),
    remedy=_remedy,
    matches=_matches,
    can_be_hoisted=False,
)
