"""Gives a kernel from `register_kernel` the arguments that the launch of its `jit_op` would get."""

from collections.abc import Callable
from typing import Any

from . import constants, tensors
from .plan import Plan


def adapted(kernel: Callable[..., Any], plan: Plan) -> Callable[..., Any]:
    """Return a function of the op's arguments. The kernel allocates any outputs itself."""
    names = [parameter.name for parameter in plan.arguments]
    defaults = {name: found.default for name, found in plan.signature.parameters.items()}
    tensor_names = [parameter.name for parameter in plan.arguments if parameter.holds_tensors]

    def call(*args: Any, **kwargs: Any) -> Any:
        positional = names[: len(args)]
        given = {**defaults, **dict(zip(positional, args, strict=True)), **kwargs}
        records = {parameter.name: constants.RECORDS[given[parameter.name]] for parameter in plan.constants}
        passed = given | {name: record.value() for name, record in records.items()}
        passed |= {name: tensors.in_layout(given[name], layout) for name, layout in plan.layouts.items()}
        tensors.require_apart(plan.op, plan.mutated, {name: (given[name], passed[name]) for name in tensor_names})
        result = kernel(*map(passed.get, positional), **{name: passed[name] for name in kwargs})
        for name, record in records.items():
            if record.content:
                record.require_unchanged(passed[name], constants.subject_of(plan.op, name))
        for name in plan.mutated:
            tensors.copy_back(given[name], passed[name])
        # The fake promises the strides of the launch's own outputs.
        outputs = [allocate(*map(passed.get, needed)) for allocate, needed in plan.outputs.values()]
        return tensors.in_strides_of(result, *outputs) if outputs else result

    return call
