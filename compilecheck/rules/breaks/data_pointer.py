from ...model.breaks import ErrorKind, Role
from ..rule import Family, Rule, Strategy
from .kind import BreakKind
from .site import Site

RULE = Rule(
    id="data-pointer",
    family=Family.BREAKS,
    strategies=(Strategy.ALWAYS_COPY, Strategy.WRAP),
    summary="The traced code uses a tensor's memory address.",
    why="""
        The compiler decides where tensors live, and whether an intermediate exists at all. `data_ptr()`
        alone traces, but computing with the address, comparing it or passing it on does not.
    """,
    remedy="""
        Pass the tensor, not its address, into a custom op, and take the address there. Checks of
        alignment or of shared storage belong inside that op too.
    """,
    bad="""
        def aligned(x):
            return x.clone() if x.data_ptr() % 16 else x

        def fn(x):
            return aligned(x).sin()
    """,
    good="""
        import torch

        @torch.library.custom_op("example::aligned_sin", mutates_args=())
        def aligned_sin(x: torch.Tensor) -> torch.Tensor:
            return (x.clone() if x.data_ptr() % 16 else x).sin()

        aligned_sin.register_fake(lambda x: torch.empty_like(x))

        def fn(x):
            return aligned_sin(x)
    """,
)

_EXPORTS = ("data_ptr", "const_data_ptr", "__dlpack__", "__cuda_array_interface__")
_CONVERTERS = ("torch.utils.dlpack.from_dlpack", "torch.utils.dlpack.to_dlpack", "torch._C._to_dlpack")


def _matches(site: Site) -> bool:
    callee = site.callee
    if callee and (callee.method in _EXPORTS or callee.name in _CONVERTERS):
        return True
    if site.op and site.found.error_kind is ErrorKind.FAKE_FAILED:
        return False
    return site.involves(Role.ADDRESS, Role.STORAGE)


def _remedy(site: Site) -> str:
    if site.op:
        return f"Let `{site.op.name}` take the tensor itself, and call `data_ptr()` inside it."
    return "Move the use of the address into the custom op that needs it, or decide from shapes and strides."


KIND = BreakKind(
    RULE,
    describe=lambda site: "uses a tensor's address, which does not exist while tracing",
    remedy=_remedy,
    matches=_matches,
    can_be_hoisted=False,
)
