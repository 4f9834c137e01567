from ...model.breaks import Role, TraceStart
from ..rule import Family, Rule, Strategy
from .kind import BreakKind
from .site import Site, is_standard

RULE = Rule(
    id="native-call",
    family=Family.BREAKS,
    strategies=(Strategy.HOIST, Strategy.WRAP),
    summary="The traced code calls compiled code: a pybind, nanobind, Cython, numba or CuPy callable.",
    why="Dynamo reads Python bytecode. A compiled function has none, so it cannot know what the call does.",
    remedy="""
        If the call works on tensors, put it inside a custom op with a fake. If it only answers a question,
        such as whether a shape is supported, ask once outside the compiled code.
    """,
    bad="""
        import zlib  # stands for any compiled extension
        import torch

        def checksum(x):
            return torch.tensor(zlib.crc32(x.contiguous().numpy()))

        def fn(x):
            return checksum(x * 2) % 256
    """,
    good="""
        import zlib
        import torch

        @torch.library.custom_op("example::checksum", mutates_args=())
        def checksum(x: torch.Tensor) -> torch.Tensor:
            return torch.tensor(zlib.crc32(x.contiguous().numpy()))

        @checksum.register_fake
        def _(x):
            return x.new_empty((), dtype=torch.int64)

        def fn(x):
            return checksum(x * 2) % 256
    """,
)

_MODELLED_BY_DYNAMO = ("builtins.", "torch.", "_operator.", "math.", "itertools.", "_functools.", "collections.")
"""When Dynamo cannot trace one of these, the cause is its arguments, not that it is compiled code."""


def _matches(site: Site) -> bool:
    callee = site.callee
    if callee is None or not callee.native or callee.role is not Role.OBJECT:
        return False
    if is_standard(callee.name) and not callee.foreign and not site.involves(Role.TENSOR, Role.ARRAY):
        return False  # much of the standard library is written in C, and is no kernel
    # PyO3 and many hand-written extensions give their classes no module, which reads as `builtins`.
    return not callee.name.startswith(_MODELLED_BY_DYNAMO) or callee.foreign


def _launches(site: Site) -> bool:
    if site.library and not site.is_direct:
        return True
    if site.involves(Role.TENSOR, Role.ARRAY, Role.ADDRESS, Role.STORAGE, Role.PLACEHOLDER):
        return True
    # Behind a break, an address is an ordinary integer.
    resumed = site.found.trace_start is TraceStart.RESUMED and not (site.callee and is_standard(site.callee.name))
    return resumed and any(operand.large for operand in site.found.operation.operands)


def _describe(site: Site) -> str:
    return "runs compiled code" if site.is_direct else "calls compiled code"


KIND = BreakKind(RULE, describe=_describe, matches=_matches, launches=_launches)
