"""Reading Python values while Dynamo traces, with guards on all that was read.

`assume_constant_result` alone would not do: it guards a function by its code only, specialises no symbolic number,
and in torch 2.7 refuses an object. So `comptime` reads the value, and a constant function hands the answer back.
"""

import threading
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])
Identify = Callable[[object], str]

_tracing = threading.local()


def constant_when_traced(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def evaluated_once(function: Callable[[Any], str], identify: Identify) -> Callable[[Any], str]:
    """A traceable form of `function`, whose argument is nested tuples. It runs for real, once for each compile.

    The graph is valid while `identify` gives the same for each object in those tuples.
    """

    return _reading(lambda variable, translator: function(_real(variable, translator, identify)))


def guarded_by(holds: Callable[[Any], bool], words: str) -> Callable[[Any], str]:
    """A traceable function of an object from outside the trace. The graph is valid while `holds` of that object."""

    def install(variable: Any, translator: Any) -> str:
        _install_guard(variable.source, holds, words)
        return words

    return _reading(install)


def _reading(read: Callable[[Any, Any], str]) -> Callable[[Any], str]:
    @constant_when_traced
    def evaluate() -> str:
        return read(*vars(_tracing).pop("value"))

    def traced(value: Any) -> str:
        from torch._dynamo.comptime import comptime

        comptime(_capture)
        return evaluate()

    return traced


def attributes_of(value: object) -> list[str]:
    """The names in an object's `__dict__`, which Dynamo cannot list in every release."""
    if not torch.compiler.is_dynamo_compiling():
        return list(getattr(value, "__dict__", ()))
    from torch._dynamo.comptime import comptime

    comptime(_capture)
    return _captured_attributes().split()


@constant_when_traced
def _captured_attributes() -> str:
    variable, translator = vars(_tracing).pop("value")
    assigned = translator.output.side_effects.store_attr_mutations.get(variable, {})
    return " ".join({**getattr(variable.value, "__dict__", {}), **assigned})


def _capture(context: Any) -> None:
    variable = context.get_local("value")._i_will_not_complain_if_bc_breaks_VariableTracker()
    _tracing.value = variable.realize(), context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def _real(variable: Any, translator: Any, identify: Identify) -> object:
    from torch._dynamo import variables

    variable = variable.realize()
    if isinstance(variable, variables.TupleVariable):
        return tuple(_real(item, translator, identify) for item in variable.items)
    if isinstance(variable, variables.SymNodeVariable):
        return variable.evaluate_expr()
    if isinstance(variable, variables.ConstantVariable):
        return variable.as_python_constant()
    if isinstance(variable, variables.UserMethodVariable):
        if "im_self" in vars(variable):  # torch 2.16
            return MethodType(variable.im_func.get_function(), _real(variable.im_self, translator, identify))
        return MethodType(variable.fn, _real(variable.obj, translator, identify))
    if isinstance(variable, variables.NumpyNdarrayVariable):
        raise TypeError(
            "Dynamo takes a NumPy number for a tensor, so it cannot be a constant: convert it with `.item()`"
        )
    if isinstance(variable, variables.TensorVariable):
        return torch.Tensor  # stands for the tensor, which the caller refuses
    if variable.source and isinstance(variable, variables.UserDefinedObjectVariable):
        return _guarded(variable.value, variable.source, identify)
    if variable.source and isinstance(variable, variables.UserFunctionVariable):
        return _guarded(variable.fn, variable.source, identify)
    try:
        is_lambda = isinstance(variable, variables.NestedUserFunctionVariable)
        return variable.get_function() if is_lambda else variable.as_python_constant()
    except NotImplementedError:
        raise TypeError(
            "an object or closure that is made inside compiled code cannot be a constant: "
            "make it beforehand, or use a dataclass or `functools.partial`"
        ) from None


def _guarded(value: object, source: Any, identify: Identify) -> object:
    expected = identify(value)

    def holds(live: object) -> bool:
        try:
            return identify(live) == expected
        except TypeError:
            return False

    _install_guard(source, holds, f"is the constant {expected}")
    return value


def _install_guard(source: Any, holds: Callable[[Any], bool], words: str) -> None:
    from torch._dynamo.guards import install_guard

    def SAME_CONSTANT(builder: Any, guard: Any) -> None:  # Dynamo's logs name a guard after this function
        add_guard(builder.get_guard_manager(guard).add_lambda_guard, holds, f"{guard.name} {words}")

    install_guard(source.make_guard(SAME_CONSTANT))


def add_guard(add: Callable[..., None], holds: Callable[..., bool], text: str) -> None:
    try:
        add(holds, [text], None)
    except TypeError:  # before guards had a user stack
        add(holds, [text])
