"""Hands Python values from code that Dynamo traces to code that really runs while it compiles.

`assume_constant_result` alone would not do: it guards a function by its code only, specialises no symbolic number,
and in torch 2.7 refuses an object. So `comptime` reads the value, and a constant function hands the answer back.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from . import guards
from .guards import Locals
from .trace import Trace

F = TypeVar("F", bound=Callable[..., Any])

_tracing = threading.local()


@dataclass(frozen=True)
class Outside:
    """Stands for an object that was there before the compiled call began. Nothing guards it yet."""

    value: Any
    source: str
    read: Callable[[Locals], Any]
    """This finds the object that is in its place in a later call."""


@dataclass(frozen=True)
class BoundMethod:
    function: Callable[..., Any]
    receiver: Any


@dataclass(frozen=True)
class Unreal:
    """Stands for a value that exists only once the graph runs."""

    kind: type


def constant_when_traced(function: F) -> F:
    """Mark the function as `torch.compiler.assume_constant_result` does, without importing Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def run_while_tracing(function: Callable[..., str]) -> Callable[[tuple[Any, ...]], str]:
    """Return a traceable function of a tuple. `function` really runs, on the `Trace` and that tuple's items.

    Within nested tuples, it gets numbers and the like as they are, with Dynamo's guards on them. Any other value is an
    `Outside`, a `BoundMethod` or an `Unreal`.
    """
    return _reading(lambda variable, translator: function(Trace(translator), *_real(variable, translator)))


def _reading(read: Callable[[Any, Any], str]) -> Callable[[Any], str]:
    @constant_when_traced
    def evaluate() -> str:
        return read(*vars(_tracing).pop("value"))

    def traced(value: Any) -> str:
        from torch._dynamo.comptime import comptime

        comptime(_capture)
        return evaluate()

    return traced


def _capture(context: Any) -> None:
    variable = context.get_local("value")._i_will_not_complain_if_bc_breaks_VariableTracker()
    _tracing.value = variable.realize(), context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def _attribute_names(variable: Any, translator: Any) -> str:
    assigned = translator.output.side_effects.store_attr_mutations.get(variable, {})
    return " ".join({**getattr(variable.value, "__dict__", {}), **assigned})


def _is_unchanged(variable: Any, translator: Any) -> str:
    is_unchanged = variable.source is not None and not translator.output.side_effects.is_modified(variable)
    return "yes" * is_unchanged


attribute_names = _reading(_attribute_names)
"""Returns the names in an object's `__dict__` to traced code, joined by spaces, as not every Dynamo can list them."""
is_from_outside = _reading(_is_unchanged)
"""Returns a true value to traced code for an object that this code has neither made nor changed."""


def _real(variable: Any, translator: Any) -> Any:
    from torch._dynamo import variables
    from torch._dynamo.source import ConstantSource, NumpyTensorSource

    variable, output = variable.realize(), translator.output
    source = None if isinstance(variable.source, ConstantSource) else variable.source
    if isinstance(variable, variables.TupleVariable) and source is None:
        return tuple(_real(item, translator) for item in variable.items)
    if isinstance(variable, variables.SymNodeVariable):
        return variable.evaluate_expr()
    if isinstance(variable, variables.ConstantVariable):
        return variable.as_python_constant()
    if isinstance(variable, variables.NumpyNdarrayVariable):  # Dynamo takes it for a tensor that an array became
        argument = variable.as_proxy().node.meta.get("grapharg")
        source = argument.source.base if argument and isinstance(argument.source, NumpyTensorSource) else None
        if source is None:
            return Unreal(variable.python_type())
    elif isinstance(variable, variables.TensorVariable):
        return Unreal(variable.python_type())
    if isinstance(variable, variables.UserMethodVariable):
        is_new = "im_self" in vars(variable)  # torch 2.16
        function, receiver = (
            (variable.im_func.get_function(), variable.im_self) if is_new else (variable.fn, variable.obj)
        )
        return BoundMethod(function, _real(receiver, translator))
    if source is not None:
        read = guards.reader(output, source)
        return Outside(read(output.local_scope), guards.name_of(source), read)
    try:
        is_lambda = isinstance(variable, variables.NestedUserFunctionVariable)
        value = variable.get_function() if is_lambda else variable.as_python_constant()
    except NotImplementedError:
        return Unreal(variable.python_type())
    return value if is_lambda or type(value) is variable.python_type() else Unreal(variable.python_type())
