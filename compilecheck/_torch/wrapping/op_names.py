"""Recognizes the objects by which Python code refers to an op."""

from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket, _OpNamespace, _Ops


def name_of_op(value: object) -> str | None:
    """Return `namespace::name`, with the overload if the value is one that has a name."""
    if isinstance(value, CustomOpDef):
        return str(value._qualname)
    if isinstance(value, OpOverload):
        return str(value.name())
    return str(value._qualified_op_name) if isinstance(value, OpOverloadPacket) else None


def path_of_op(value: object) -> str | None:
    """Return a text that also tells an op's definition, its overload and its packet apart."""
    return (name := name_of_op(value)) and f"{type(value).__name__} {name}"


def is_op_namespace(value: object) -> bool:
    """Return whether the value is `torch.ops` or one of its attributes."""
    return isinstance(value, _Ops | _OpNamespace)
