"""Runs the target uncompiled, forward and backward, so that the calls that it makes can be watched."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from ..._torch import custom_ops, dispatch, isolation
from ..._torch.dispatch import Arguments, Overload
from ...model.audit import Op, OpCall
from ...model.code import Frame
from ...model.kernels import Variation
from ...model.log import may_raise
from ...model.phrases import gist
from ...values.spelling import as_arguments
from .calls import Call
from .describe import Describer
from .gradients import backward
from .subject import Subject, invoke


class OwnError(BaseException):
    """Carries a fault of the audit's out through the target, which might swallow or be blamed for an `Exception`."""


def exercise(
    subject: Subject,
    call: Call,
    watcher: contextlib.AbstractContextManager[object] | None = None,
    finish: Callable[[Any], object] = backward,
) -> BaseException | None:
    """Run the target, pass its output to `finish`, and return what the forward pass raised, if anything."""
    with subject.fresh(call) as twin, isolation.uncompiled(), contextlib.ExitStack() as stack:
        if watcher is not None:
            stack.enter_context(isolation.on_compiled_branches())
            stack.enter_context(watcher)
        try:
            output = invoke(subject.target, twin)
        except (Exception, SystemExit) as error:  # the target may raise anything
            return error.with_traceback(None)  # which would keep the run's tensors alive
        with may_raise("The backward"):
            finish(output)
    return None


def describe_op(op: Overload, describer: Describer) -> Op:
    name, implementation = op.name(), custom_ops.implementation(op)
    return Op(
        name,
        dispatch.declared_writes(op),
        describer.definition(implementation) if implementation else None,
        describer.definition(fake) if (fake := custom_ops.registered_fake(name)) else None,
        describer.definition(backward) if (backward := custom_ops.registered_backward(name)) else None,
        has_mutates_args=implementation is not None,
    )


def describe_call(
    op: Overload, arguments: Arguments, variation: Variation, describer: Describer, stack: tuple[Frame, ...] = ()
) -> OpCall:
    """Describe one call of an op. Without a `stack`, the op's caller must still be running."""
    tokens = custom_ops.constant_arguments(op.name())
    spelled = as_arguments(arguments, dispatch.keyword_only(op))
    spelled = tuple(dataclasses.replace(arg, source=None) if arg.name in tokens else arg for arg in spelled)
    return OpCall(describe_op(op, describer), stack or describer.stack_beneath(exercise.__code__), spelled, variation)


def summary(error: BaseException) -> str:
    return gist(f"{type(error).__name__}: {error}".splitlines()[0]).removesuffix(":")
