"""Describes a call of any kind of kernel, for the events of the audit."""

from typing import Any

from ..._torch.dispatch import Arguments
from ...kernels.call import CustomOpCall, KernelCall
from ...kernels.passes import BackwardCall, ForwardCall
from ...model.audit import KernelKind, Op, OpCall
from ...model.code import Frame
from ...model.kernels import Variation
from ...values.spelling import as_arguments
from ..target.describe import Describer
from ..target.exercise import describe_call, exercise
from .discovery import Kernels


def described(call: KernelCall, kernels: Kernels, describer: Describer) -> OpCall:
    """Describe a call whose caller is still running."""
    if isinstance(call, CustomOpCall):
        return describe_call(call.kernel, call.arguments, call.variation, describer)
    if isinstance(call, ForwardCall | BackwardCall):
        kind = KernelKind.FORWARD if isinstance(call, ForwardCall) else KernelKind.BACKWARD
        stack, wants = kernels.functions[call.kernel].stack, getattr(call, "wants", ())
        arguments = {
            name: arg.detach().requires_grad_() if name in wants else arg for name, arg in call.arguments.items()
        }
        return described_pass(call.kernel, kind, arguments, stack, describer, call.variation)
    module = call.kernel.__module__ or ""  # a function that `exec` has made may have none
    definition = describer.start_of(call.kernel.__code__, module)
    op = Op(definition.function, definition=definition, module=module, kind=KernelKind.FUNCTION)
    return OpCall(op, describer.stack_beneath(exercise.__code__)[:-1], as_arguments(call.arguments, ()), call.variation)


def described_pass(
    function: Any,
    kind: KernelKind,
    arguments: Arguments,
    stack: tuple[Frame, ...],
    describer: Describer,
    variation: Variation | None = None,
) -> OpCall:
    """Describe a call of an `autograd.Function`, or of its forward or its backward."""
    forward, backward = map(describer.definition, (function.forward, function.backward))
    name = function.__qualname__ if kind is KernelKind.AUTOGRAD_FUNCTION else f"{function.__qualname__}.{kind.value}"
    definition = backward if kind is KernelKind.BACKWARD else forward
    op = Op(name, definition=definition, backward=backward, module=function.__module__, kind=kind)
    return OpCall(op, stack, as_arguments(arguments, ()), variation or Variation())
