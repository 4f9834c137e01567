"""Picks out the distinct calls of kernels while a program runs."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from .._torch.dispatch import Arguments, Overload
from ..model.kernels import Variation
from ..values.tensors import is_plain
from ..values.walk import leaves
from .call import CustomOpCall, KernelCall
from .memory import ONES, Allocations

MOST_SIGNATURES = 16
"""This limits the distinct calls of each op on the example inputs."""
MOST_PER_TRIAL = 4
"""This limits each op's distinct calls in any other trial, and the sets of numbers tried with one set of tensors."""


class Signatures:
    """Tracks the distinct calls of each op, up to a cap."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._seen: dict[str, dict[object, set[object]]] = defaultdict(dict)
        self.capped: dict[str, None] = {}

    def admits(self, name: str, arguments: Arguments) -> bool:
        values = [value for _, value in leaves(dict(arguments), "")]
        numbers = tuple(repr(value) for value in values if type(value) in (int, float))
        seen = self._seen[name]
        alike = seen.get(kinds := tuple(map(_kind, values)), set())
        if numbers in alike:
            return False
        if len(alike) >= MOST_PER_TRIAL or sum(map(len, seen.values())) >= self._most:
            self.capped[name] = None
            return False
        seen[kinds] = alike | {numbers}
        return True


def _kind(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return (value.dtype, value.device, value.shape, value.stride()) if is_plain(value) else type(value)
    return value if isinstance(value, bool | str | torch.dtype) else type(value)


class OpInterceptor(Allocations):
    """Hands each call of a custom op to `on_call`, and then lets it go ahead.

    It fills what `empty` returns, so that an out-parameter can be told from an input.
    """

    def __init__(
        self, on_call: Callable[[KernelCall], object], variation: Variation | None = None, *, guard: bool = False
    ) -> None:
        super().__init__(ONES, guard=guard)
        self._on_call, self._variation = on_call, variation or Variation()

    def on_custom_op(self, op: Overload, arguments: Arguments) -> Any:
        self._on_call(call := CustomOpCall(op, arguments, self._variation))
        return self.proceed(call)

    def proceed(self, call: KernelCall) -> Any:
        return call.launch(self, call.arguments)
