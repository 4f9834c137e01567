from ...model.breaks import Action, ErrorKind, Role
from ..rule import Family, Rule, Strategy
from .kind import BreakKind
from .site import Site

RULE = Rule(
    id="data-dependent",
    family=Family.BREAKS,
    fallbacks=(Strategy.WRITE_FAKE,),
    summary="Python needs a tensor's values to decide what to do next.",
    why="""
        Dynamo traces with shapes and dtypes, not values, so it cannot take a branch, run a loop or index
        a list by one. Newer releases trace `.item()` itself; only what is done with the number breaks.
    """,
    remedy="""
        Choose between values with `torch.where`, and between computations with `torch.cond`. State what you
        know about a number with `torch._check`. A loop over values belongs inside a custom op.
    """,
    bad="""
        def fn(x):
            if x.sum() < 0:
                x = -x
            return x
    """,
    good="""
        import torch

        def fn(x):
            return torch.where(x.sum() < 0, -x, x)
    """,
)

_READS = ("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero")
_NEEDS_NUMBER = tuple(
    f"builtins.{name}" for name in ("bool", "int", "float", "range", "min", "max", "sorted", "any", "all")
)
_VALUES = (Role.TENSOR, Role.SYMBOL, Role.ARRAY)


def is_certain(site: Site) -> bool:
    return site.found.error_kind is ErrorKind.DATA_DEPENDENT


def _matches(site: Site) -> bool:
    if site.found.error_kind is ErrorKind.FAKE_FAILED:
        return False
    for operation in (site.found.operation, site.found.innermost):
        callee, operands = operation.callee, operation.operands
        if callee and callee.role in _VALUES and callee.method in _READS:
            return True
        if operation.action is Action.BRANCH or (callee and callee.name in _NEEDS_NUMBER):
            if operation.involves(*_VALUES):
                return True
        elif operation.action is Action.INDEX and len(operands) > 1:
            return operands[0].role is Role.OBJECT and operands[-1].role in _VALUES
    return False


CAPTURING = (
    "torch breaks the graph there unless `capture_dynamic_output_shape_ops` and `capture_scalar_outputs` are set in "
    "`torch._dynamo.config`, as `fullgraph=True` implies in recent releases."
)


def _branches(site: Site) -> bool:
    return site.found.operation.action is Action.BRANCH


def _remedy(site: Site) -> str:
    if _branches(site):
        return "Choose with `torch.where` or `torch.cond`, or state what always holds with `torch._check`."
    return (
        "Keep the values in tensors, or pass them in as Python numbers. If the code that reads them ends in a tensor, "
        "it can be a custom op."
    )


KIND = BreakKind(
    RULE,
    describe=lambda site: (
        f"{'branches on' if _branches(site) else 'needs'} a tensor's values, which are unknown while tracing"
    ),
    remedy=_remedy,
    matches=_matches,
    can_be_hoisted=False,
)
