"""Finds ops and hooks again by name, in another process."""

import importlib
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .._torch.wrapping.definition import defined


def find_op(name: str, homes: Sequence[str], hooks: Sequence[Callable[..., object]] = ()) -> Any:
    """Return the op of this name. Pickles name this function, so it must keep its path and signature."""
    for module in homes:
        if defined(name) is None:
            importlib.import_module(module)
    op = defined(name)
    if op is None:
        raise pickle.UnpicklingError(
            f"importing {' and '.join(homes)} did not define the op {name}. To use an op in another process, define it "
            'at the top level of a module, outside any `if __name__ == "__main__"`.'
        )
    for hook in hooks:  # some may have been added after the definition
        op.register_post_load(hook)
    return op


def require_findable(hook: Callable[..., object], op: str) -> None:
    """Raise unless looking up the hook's name finds it. Lambdas, nested functions and bound methods have names too."""
    module, name = getattr(hook, "__module__", None), getattr(hook, "__qualname__", None)
    found: object = sys.modules.get(module or "")
    for part in (name or "").split("."):
        found = getattr(found, part, None)
    if found is not hook:
        label = f"{module}.{name}" if module and name else repr(hook)
        raise pickle.PicklingError(
            f"{op} cannot be pickled: its post-load hook {label} cannot be found again by name, and the kernel must "
            "not run without it. Make the hook a function at the top level of a module."
        )
