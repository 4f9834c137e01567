"""Holds definitions for the scripts that `--repro` writes. Each script gets the source of those that it needs."""

import random
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._torch.dispatch import TorchDispatchMode
from ...kernels.memory import Guarded, copy_into, fill
from ...kernels.randomness import GRADIENT_SEED
from ...values.tolerance import Tolerance

_NEW = ("empty", "new_empty", "zeros", "new_zeros", "ones", "new_ones", "full", "new_full", "clone")


class Bands(TorchDispatchMode):  # type: ignore[misc]
    """Puts each tensor between two bands of one byte, and fills each `empty` with it."""

    def __init__(self, byte: int) -> None:
        super().__init__()
        self.byte = byte
        self.blocks: list[Guarded] = []

    def guarded(self, tensor: Any, is_blank: bool = False) -> Any:
        if isinstance(tensor, list):
            return list(map(self.guarded, tensor))
        if not torch.is_tensor(tensor) or not tensor.numel():
            return tensor
        self.blocks.append(block := Guarded([tensor], self.byte, len(self.blocks)))
        return fill(block.views[0], self.byte) if is_blank else copy_into(block.views[0], tensor.detach())

    def around(self, args: dict[str, Any]) -> dict[str, Any]:
        return {name: self.guarded(value) for name, value in args.items()}

    def fill(self, tensor: torch.Tensor) -> None:
        tensor.untyped_storage().fill_(self.byte)

    def call(self, op: Any, args: dict[str, Any]) -> Any:
        # `redispatch` goes straight to the kernel, so that this mode sees the kernel's allocations.
        device = next((tensor.device.type for tensor in tensors_in(args) if not tensor.is_cpu), "cpu")
        torch.manual_seed(0)
        try:
            with self, torch.no_grad():
                if not hasattr(op, "redispatch"):
                    return op(**args)
                return op.redispatch(torch.DispatchKeySet(getattr(torch.DispatchKey, device.upper())), **args)
        except Exception as error:
            print("It refuses these arguments, which is fine:", error)
            sys.exit()

    def assert_untouched(self) -> None:
        for block in self.blocks:
            assert not (damage := block.damage()), f"elements outside a tensor were written: {damage}"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return self.guarded(result, "empty" in func.__name__) if func.__name__.startswith(_NEW) else result


def assert_same(actual: object, expected: object) -> None:
    tolerance = Tolerance.estimated(tensors_in(expected))
    for got, wanted in zip(tensors_in(actual), tensors_in(expected), strict=True):
        is_inexact = wanted.is_floating_point() or wanted.is_complex()
        relative, absolute = tolerance.bounds(wanted, wanted.dtype) if is_inexact else (0, 0)
        got, wanted = (tensor.float() if tensor.itemsize == 1 else tensor for tensor in (got, wanted))
        torch.testing.assert_close(got, wanted, rtol=relative, atol=absolute, equal_nan=True, check_stride=False)


def outcome(call: Callable[..., Any], function: Any, args: dict[str, Any], seed: int) -> list[torch.Tensor]:
    """Return the outputs, the inputs and a module's state afterwards, and the gradients."""
    torch.manual_seed(seed)
    random.seed(seed)
    outputs = tensors_in(call(function, args))
    roots = [output for output in outputs if output.requires_grad]
    if roots:
        torch.autograd.backward(roots, weights_for(roots))
    gradients = [tensor.grad for tensor in tensors_in(args) if tensor.grad is not None]
    state, module = [], getattr(function, "_orig_mod", function)
    if isinstance(module, torch.nn.Module):
        gradients += [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
        module.zero_grad()
        attributes = [value for part in module.modules() for value in vars(part).values()]
        state = [*module.buffers(), *filter(torch.is_tensor, attributes)]
    return [tensor.detach().clone() for tensor in outputs + tensors_in(args) + state + gradients]


def differentiable(op: Any, args: dict[str, Any], places: Sequence[int]) -> list[torch.Tensor]:
    torch.manual_seed(0)
    copies = {name: value.clone() if torch.is_tensor(value) else value for name, value in args.items()}
    outputs = tensors_in(op(**copies))
    return [outputs[place] for place in places]


def weights_for(outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(GRADIENT_SEED)
    return [torch.randn(output.shape, generator=generator).to(output) for output in outputs]


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Return the same values in another layout, with room behind them for a kernel that ignores it."""
    length = tensor.numel() + sum(size * stride for size, stride in zip(tensor.shape, strides, strict=True))
    strided = tensor.new_zeros(length).as_strided(tensor.shape, strides)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    strided[distinct] = tensor[distinct]
    return strided.detach()


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in tensors_in(part)]
    if hasattr(value, "__dict__") and not (torch.is_tensor(value) or callable(value)):
        return tensors_in(vars(value))
    return [value] if torch.is_tensor(value) else []
