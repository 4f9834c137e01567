"""Facts about operators that are registered outside torch."""

from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._library.simple_registry import singleton
from torch._ops import OpOverload, OpOverloadPacket

_TORCH_NAMESPACES = ("aten::", "prims::", "prim::")


def name_of(callee: Any) -> str | None:
    """`namespace::name` if this is a custom op, however it was registered."""
    if isinstance(callee, CustomOpDef):
        name = callee._qualname
    elif isinstance(callee, OpOverloadPacket):
        name = callee._qualified_op_name
    elif isinstance(callee, OpOverload):
        name = callee.name()
    else:
        return None
    return None if name.startswith(_TORCH_NAMESPACES) else str(name)


def implementation(op: Any) -> Any:
    """The function under `@custom_op`, or `None` for an op that was registered another way."""
    definition = OPDEFS.get(name_of(op) or "")
    return definition and definition._init_fn


def has_fake(name: str) -> bool:
    # `custom_op` always registers a fake, which raises until the author supplies one.
    if name in OPDEFS:
        return OPDEFS[name]._abstract_fn is not None
    if singleton.find(name).fake_impl.kernel is not None:
        return True
    try:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(name, "Meta"))
    except RuntimeError:  # a packet whose overloads all have names of their own
        return False
