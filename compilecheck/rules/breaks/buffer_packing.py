from ...model.breaks import Role
from ..rule import Family, Rule, Strategy
from .kind import BreakKind
from .site import Site

RULE = Rule(
    id="buffer-packing",
    family=Family.BREAKS,
    strategies=(Strategy.HOIST, Strategy.WRAP),
    summary="The traced code packs or reads raw bytes with `struct`, `memoryview`, `bytearray` or `array`.",
    why="""
        Launchers lay out a kernel's arguments in a byte buffer, and Dynamo has no model of one.
        Newer releases fold `struct.pack` of constants, which is then not reported.
    """,
    remedy="""
        If the bytes are a launch's arguments, pack them inside the custom op that launches. If they are
        a table, decode it once, outside the compiled code.
    """,
    bad="""
        import struct
        import torch

        TABLE = struct.pack("2f", 0.5, 2.0)

        def fn(x):
            low, high = memoryview(TABLE).cast("f")
            return x.clamp(low, high)
    """,
    good="""
        import struct
        import torch

        LOW, HIGH = memoryview(struct.pack("2f", 0.5, 2.0)).cast("f")

        def fn(x):
            return x.clamp(LOW, HIGH)
    """,
)

_BUFFERS = ("builtins.memoryview", "builtins.bytearray", "array.array", "mmap.mmap", "_io.BytesIO")


def _makes_bytes(site: Site) -> bool:
    return bool(site.callee and (site.callee.name == "builtins.bytes" or site.callee.method == "tobytes"))


KIND = BreakKind(
    RULE,
    describe=lambda site: "packs or reads a raw byte buffer",
    calls=("struct", "_struct", "builtins.int.to_bytes", "builtins.int.from_bytes", *_BUFFERS),
    handles=_BUFFERS,
    matches=_makes_bytes,
    launches=lambda site: site.involves(Role.ADDRESS),
)
