"""Recognises an op that is registered on first use, inside the compiled code."""

from . import other_break
from .kind import BreakKind
from .site import Site

_REGISTER = ("torch.library.", "torch._library.", "torch._ops._Ops.load_library", "compilecheck.ops.custom.custom_op")


def _registers(site: Site) -> bool:
    return site.is_direct and not site.op and any(name.startswith(_REGISTER) for name in site.names_called)


KIND = BreakKind(
    other_break.RULE,
    describe=lambda site: "registers an op, which cannot be done while Dynamo traces",
    remedy=lambda site: (
        "Register the op at import. Or do it in a function that takes no tensor and returns the op, and put "
        "`@compilecheck.hoist` on that function."
    ),
    matches=_registers,
)
