"""Records where and how often the uncompiled target calls its custom ops, and which copies it makes for them."""

import sys
import traceback
import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._torch import dispatch
from ..._torch.dispatch import Arguments, Interceptor, Overload
from ...model.audit import OpCall
from ...model.kernels import Variation
from ...values.tensors import is_plain
from ...values.walk import tensors_in
from ..target.describe import Describer
from ..target.exercise import describe_call

_COPYING = frozenset({
    "_to_copy", "cat", "clone", "constant_pad_nd", "copy_", "flip", "index_select", "repeat", "roll", "stack",
})  # fmt: skip


@dataclass
class Site:
    """Counts the calls of an op from one call stack."""

    call: OpCall
    calls: int = 0
    own_copies: Counter[str] = field(default_factory=Counter)
    """This counts, by argument, the tensors that the target had just made from another in one pass over it."""


class Usage(Interceptor):
    def __init__(self, describer: Describer) -> None:
        super().__init__()
        self._describer = describer
        self._copies: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._sites: dict[str, dict[object, Site]] = defaultdict(dict)

    @property
    def sites(self) -> dict[str, list[Site]]:
        return {name: list(sites.values()) for name, sites in self._sites.items()}

    def on_torch_op(self, op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, name = op(*args, **kwargs), op.overloadpacket.__name__
        # Inductor reduces `x * 1` to a copy, so any new pointwise result may be one.
        if name in _COPYING or (dispatch.has_tag(op, "pointwise") and not dispatch.declares_aliases(op)):
            self._copies.update(_storages(result))
        return result

    def on_custom_op(self, op: Overload, arguments: Arguments) -> Any:
        sites = self._sites[op.name()]
        stack = tuple((frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe()))
        if stack not in sites:
            sites[stack] = Site(describe_call(op, arguments, Variation(), self._describer))
        sites[stack].calls += 1
        for name, value in arguments.items():
            sites[stack].own_copies[name] += sum(storage in self._copies for storage in _storages(value))
        return super().on_custom_op(op, arguments)


def _storages(value: object) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors_in(value).values() if is_plain(tensor)]
