"""Name every cause that stops a kernel from compiling under torch.compile.

PYTEST_DONT_REWRITE, or pytest would warn whenever this package was imported before its plugin.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._torch.own_code import with_own_code
    from .adapting import adapt
    from .api.checking import check
    from .api.fixing import fix
    from .api.report import CheckReport
    from .api.timing import bench
    from .model.errors import UsageError
    from .ops.custom import Op, custom_op
    from .ops.hoisting import hoist
    from .ops.jit import JitOp, jit_op
    from .ops.like import like
    from .ops.parameters import Constant, Stream

__version__ = "0.1.0"
__all__ = [
    "CheckReport",
    "Constant",
    "JitOp",
    "Op",
    "Stream",
    "UsageError",
    "adapt",
    "bench",
    "check",
    "custom_op",
    "fix",
    "hoist",
    "jit_op",
    "like",
    "with_own_code",
]

# Loaded on first use: the command must start without torch, and the worker without rich.
_HOMES = {
    "adapt": ".adapting",
    "bench": ".api.timing",
    "check": ".api.checking",
    "fix": ".api.fixing",
    "CheckReport": ".api.report",
    "UsageError": ".model.errors",
    "custom_op": ".ops.custom",
    "Op": ".ops.custom",
    "hoist": ".ops.hoisting",
    "jit_op": ".ops.jit",
    "JitOp": ".ops.jit",
    "like": ".ops.like",
    "Constant": ".ops.parameters",
    "Stream": ".ops.parameters",
    "with_own_code": "._torch.own_code",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
