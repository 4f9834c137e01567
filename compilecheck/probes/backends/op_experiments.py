"""Runs one custom op by itself, to find out why the compiled target fails or differs at that op."""

from typing import Any

import torch

from ..._torch import dispatch, entry, isolation
from ..._torch.dispatch import Arguments, Overload
from ...kernels.call import labelled_outputs
from ...values.compare import first_difference
from ...values.copying import copied
from ...values.tensors import is_plain
from ...values.tolerance import EXACT


def cached_by_address(op: Overload, arguments: Arguments) -> str | None:
    """Return an argument whose new values the op ignores if they are at an address that it has seen."""
    for name, tensor in arguments.items():
        if isinstance(tensor, torch.Tensor) and is_plain(tensor) and name not in dispatch.declared_writes(op):
            try:
                if _ignores_new_values(op, arguments, name):
                    return name
            except Exception:  # the op may refuse the other values in any way
                continue
    return None


def _ignores_new_values(op: Overload, arguments: Arguments, name: str) -> bool:
    def results(tensor: torch.Tensor) -> Any:
        given = {**copied(dict(arguments)), name: tensor}
        written = {label: given[label] for label in dispatch.declared_writes(op)}
        return copied({**labelled_outputs(dispatch.call(op, given)), **written})

    seen = arguments[name].clone()
    other = seen * 0.5 + 0.25 if seen.is_floating_point() else seen.flatten().roll(1).view_as(seen)
    before = results(seen)
    seen.data.copy_(other)  # as when inductor reuses a buffer, the tensor's version stays the same
    return not first_difference(before, results(seen), EXACT) and bool(first_difference(before, results(other), EXACT))


def fails_alone(op: Overload, arguments: Arguments, error: type[BaseException]) -> bool:
    """Return whether a graph with only this call fails under `aot_eager`, with that kind of error."""
    args, kwargs = dispatch.split(op, copied(dict(arguments)))
    try:
        with isolation.fresh_dynamo(), isolation.quiet():
            entry.compile_apart(op, backend="aot_eager")(*args, **kwargs)
    except Exception as raised:
        return type(getattr(raised, "inner_exception", raised)) is error
    return False
