"""Inputs guessed from a signature, for a target that comes with none."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch

from ..model.errors import UsageError
from ..model.specs import DtypeSpec, Spec, TensorSpec
from ..probes.calls import signature_of

_SIZE = 8
"""Square, so that any two guessed tensors can be added or multiplied."""
_SCALARS: dict[str, object] = {
    "int": _SIZE,
    "float": 1.0,
    "bool": False,
    "str": "",
    "dtype": DtypeSpec("float32"),
}
_SCALAR_NAMES: dict[str, object] = {
    "dim": -1, "axis": -1, "eps": 1e-5, "epsilon": 1e-5, "alpha": 1.0, "scale": 1.0, "n": _SIZE,
}  # fmt: skip
_INDEX_NAME = re.compile(r"(.*_)?(ids|idx|index|indices|labels|tokens|positions)")


def guess(target: Callable[..., Any]) -> list[Spec]:
    signature = signature_of(target)
    if signature is None:
        raise UsageError(
            "the target has no signature to guess its inputs from. Give them with -i, as in -i 'f32[4,8]'."
        )
    parameters = signature.parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    specs = [Spec(p.name if p.kind is p.KEYWORD_ONLY else None, _value_for(p)) for p in required]
    if not specs and any(p.kind is p.VAR_POSITIONAL for p in parameters):
        specs = [Spec(None, TensorSpec("float32", (_SIZE, _SIZE)))]
    module = getattr(target, "__self__", target)
    if specs and isinstance(specs[0].value, TensorSpec) and isinstance(module, torch.nn.Module):
        specs[0] = Spec(specs[0].keyword, _for_first_layer(module) or specs[0].value)
    return specs


def _value_for(parameter: inspect.Parameter) -> object:
    # As text, since annotations may be strings that name things we cannot import.
    words = [] if parameter.annotation is parameter.empty else re.findall(r"\w+", str(parameter.annotation))
    if not any(word.endswith("Tensor") for word in words):
        if parameter.name in _SCALAR_NAMES:
            return _SCALAR_NAMES[parameter.name]
        if scalar := next((word for word in words if word in _SCALARS), None):
            return _SCALARS[scalar]
    if "LongTensor" in words or _INDEX_NAME.fullmatch(parameter.name):
        return TensorSpec("int64", (_SIZE,))
    is_mask = "BoolTensor" in words or parameter.name == "mask"
    return TensorSpec("bool" if is_mask else "float32", (_SIZE, _SIZE))


def _for_first_layer(module: torch.nn.Module) -> TensorSpec | None:
    nn = torch.nn
    for layer in module.modules():
        if isinstance(layer, nn.Embedding):
            return TensorSpec("int64", (2, _SIZE))
        if isinstance(layer, nn.Linear):
            shape: tuple[int, ...] = (_SIZE, layer.in_features)
        elif isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            shape = (2, layer.in_channels, *(32 for _ in layer.kernel_size))
        else:
            continue
        return TensorSpec(str(layer.weight.dtype).removeprefix("torch."), shape)
    return None
