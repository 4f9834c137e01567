"""Keeps a compiled op from writing the wrong part of a tensor, when that tensor starts inside its storage.

Functionalization passes a mutating op the base of each view, and the view's storage offset. Inductor lowers a symbolic
offset to 0 (pytorch/pytorch#198068), and an offset that the base itself has is counted twice. Inductor also replaces a
copy of a view with the view, and then reads that view as if it began at the start of its storage.
"""

import functools
from typing import Any

import torch
from torch._library.simple_registry import singleton
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from .schemas import schema_of


def protect(op: Any) -> Any:
    """Make the op write to a copy of each view that torch would misplace, until the returned handle is destroyed."""
    return singleton.find(op.name()).torch_dispatch_rules.register(FunctionalTensorMode, _through_copies)


def is_protected(op: Any) -> bool:
    is_op = isinstance(op, torch._ops.OpOverload)
    return is_op and singleton.find(op.name()).torch_dispatch_rules.find(FunctionalTensorMode) is not None


def _through_copies(mode: Any, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _clone_without_offsets()
    copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def passed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(passed, value))
        if isinstance(value, FunctionalTensor) and id(value) not in copies and _would_be_misplaced(value):
            copies[id(value)] = value, _copy_of(value)
        return copies[id(value)][1] if id(value) in copies else value

    is_written = {argument.name: argument.mutated for argument in schema_of(op).arguments}
    with mode:
        args = tuple(
            passed(value) if is_written[name] else value for name, value in zip(is_written, args, strict=False)
        )
        kwargs = {name: passed(value) if is_written[name] else value for name, value in kwargs.items()}
    result = mode.__torch_dispatch__(op, types, args, kwargs)
    with mode:
        for view, copy in copies.values():
            view.copy_(copy)
    return result


def _would_be_misplaced(view: Any) -> bool:
    from torch._higher_order_ops.auto_functionalize import get_base, is_alias
    from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

    if (base := get_base(view)) is None or is_alias(base, view) or _is_expanded(view):
        return False
    return not (is_concrete_int(view.storage_offset()) and statically_known_true(base.storage_offset() == 0))


@functools.cache
def _clone_without_offsets() -> None:
    """Give our ops a plain copy of each base that inductor cannot let them write in place."""
    from torch._higher_order_ops import auto_functionalize

    decompose = auto_functionalize.auto_functionalized_v2_dense

    @functools.wraps(decompose)
    def extended(_mutable_op: Any, _only_clone_these_bases: tuple[int, ...] | None = None, **kwargs: Any) -> Any:
        op, to_clone = _mutable_op, _only_clone_these_bases  # only inductor lists the bases
        if to_clone and is_protected(op):
            bases = kwargs["_all_bases"]
            ours = [at for at in to_clone if bases[at] is not None and not _is_expanded(bases[at])]
            kwargs["_all_bases"] = [_copy_of(base) if at in ours else base for at, base in enumerate(bases)]
            to_clone = tuple(at for at in to_clone if at not in ours)
        return decompose(op, to_clone, **kwargs)

    auto_functionalize.auto_functionalized_v2_dense = extended


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy at the start of its storage. It keeps the strides, since a kernel may be given them as numbers."""
    # Inductor lowers `copy_` into a new tensor as another name for the source.
    return torch.ops.aten.copy.default(tensor.new_empty_strided(tensor.shape, tensor.stride()), tensor)


def _is_expanded(tensor: torch.Tensor) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return any(statically_known_true(step == 0) and not statically_known_true(size == 1) for size, step in steps)
