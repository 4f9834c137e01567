from ...model.breaks import Action
from ..rule import Family, Rule, Strategy
from .kind import BreakKind
from .site import Site

RULE = Rule(
    id="ctypes",
    family=Family.BREAKS,
    strategies=(Strategy.HOIST, Strategy.WRAP),
    summary="The traced code calls C through ctypes or cffi.",
    why="""
        A foreign call receives raw addresses, and the tensors that Dynamo traces with have none. Nor can
        it tell which of them the call reads or writes. With cffi, torch's own error names a lock.
    """,
    remedy="""
        Put the call, and the conversions that lead up to it, inside a custom op. Give the op a fake that
        describes its outputs, and list the arguments that it writes in `mutates_args`.
    """,
    bad="""
        import ctypes
        import torch

        def copy(x):
            x = x.contiguous()
            out = torch.empty_like(x)
            ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
            return out

        def fn(x):
            return copy(x).relu()
    """,
    good="""
        import ctypes
        import torch

        @torch.library.custom_op("example::copy", mutates_args=())
        def copy(x: torch.Tensor) -> torch.Tensor:
            x = x.contiguous()
            out = torch.empty_like(x)
            ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
            return out

        @copy.register_fake
        def _(x):
            return x.new_empty(x.shape)

        def fn(x):
            return copy(x).relu()
    """,
)

_CFFI = ("cffi", "_cffi_backend")
_SCALARS = ("builtins.int", "builtins.float", "builtins.bool", "builtins.bytes", "builtins.str")
_LOADERS = ("ctypes.CDLL", "ctypes.PyDLL", "ctypes.LibraryLoader", "ctypes.util", "cffi.api.FFI.dlopen")


def _loads_library(site: Site) -> bool:
    if any(frame.package in ("ctypes", "cffi") and frame.function.endswith("__getattr__") for frame in site.below):
        return True
    if any(name.startswith("_ctypes.CFuncPtr") for name in site.names_called):
        return False  # a function's class is defined inside CDLL, and is named after it
    return any(name.startswith(_LOADERS) for name in site.names_called)


def _describe(site: Site) -> str:
    bridge = "cffi" if any(name.startswith(_CFFI) for name in site.names_called + site.names_handled) else "ctypes"
    if _loads_library(site):
        return f"loads a library, or looks up a symbol, through {bridge}"
    if _calls_function(site):
        return f"calls C through {bridge}"
    return f"makes a C value with {bridge}" if site.found.operation.action is Action.CALL else f"goes through {bridge}"


def _calls_function(site: Site) -> bool:
    callee = site.callee
    return bool(callee and not callee.is_class and {"_ctypes.CFuncPtr", "_cffi_backend._CDataBase"} & set(callee.names))


def _launches(site: Site) -> bool:
    operands = site.found.operation.operands
    only_small_values = all(operand.name in _SCALARS and not operand.large for operand in operands)
    return not _loads_library(site) and not (site.is_direct and _calls_function(site) and only_small_values)


KIND = BreakKind(
    RULE,
    describe=_describe,
    calls=("ctypes", "_ctypes", *_CFFI),
    handles=("_ctypes", "_cffi_backend"),
    launches=_launches,
)
