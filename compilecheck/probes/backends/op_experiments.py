"""Runs one custom op by itself, to find out why the compiled target fails or differs at that op."""

from typing import Any

import torch

from ..._torch import dispatch, entry, isolation
from ..._torch.dispatch import Arguments, Overload
from ...kernels.call import labelled_outputs
from ...model.log import may_raise
from ...values.compare import first_difference
from ...values.copying import copied
from ...values.tensors import is_plain
from ...values.tolerance import Tolerance


def cached_by_address(op: Overload, arguments: Arguments) -> str | None:
    """Return an argument for which the op gives another result at an address that it has seen than at a new one."""
    for name, tensor in arguments.items():
        if isinstance(tensor, torch.Tensor) and is_plain(tensor) and name not in dispatch.declared_writes(op):
            with may_raise(f"{op} with other values in `{name}`"):
                if _depends_on_address(op, arguments, name):
                    return name
    return None


def _depends_on_address(op: Overload, arguments: Arguments, name: str) -> bool:
    def results(tensor: torch.Tensor) -> Any:
        given = {**copied(dict(arguments)), name: tensor}
        written = {label: given[label] for label in dispatch.declared_writes(op)}
        return copied({**labelled_outputs(dispatch.call(op, given)), **written})

    seen = arguments[name].clone()
    values = seen * 0.5 + 0.25 if seen.is_floating_point() else seen.flatten().roll(1).view(seen.shape)
    other, tolerance = torch.empty_like(seen).copy_(values), Tolerance(share=0.0).loosened()
    results(seen)
    seen.data.copy_(other)  # as when inductor reuses a buffer, the tensor's version stays the same
    fresh, reused, again = results(other), results(seen), results(other)
    return bool(first_difference(fresh, reused, tolerance)) and not first_difference(fresh, again, tolerance)


def fails_alone(op: Overload, arguments: Arguments, error: type[BaseException]) -> bool:
    """Return whether a graph with only this call fails under `aot_eager`, with that kind of error."""
    args, kwargs = dispatch.split(op, copied(dict(arguments)))
    try:
        with isolation.fresh_dynamo(), isolation.quiet():
            entry.compile_apart(op, backend="aot_eager")(*args, **kwargs)
    except Exception as raised:
        return type(getattr(raised, "inner_exception", raised)) is error
    return False
