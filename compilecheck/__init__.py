"""Name every cause that stops a kernel from compiling under torch.compile."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import CheckReport, check
    from .model.errors import UsageError

__version__ = "0.1.0"
__all__ = ["CheckReport", "UsageError", "check"]

# Loaded on first use: the command must start without torch, and the worker without rich.
_HOMES = {"check": ".api", "CheckReport": ".api", "UsageError": ".model.errors"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
