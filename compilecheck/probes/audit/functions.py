"""Recording how the target applies each `autograd.Function` whose forward calls a custom op."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from ...kernels.intercept import Signatures
from ...model.audit import Op, OpCall
from ...model.code import Frame
from ...model.events import Emit
from ...model.kernels import Variation
from ..describe import Describer
from ..literals import as_arguments
from .census import Census
from .derivatives import MOST_DIFFERENTIATED, Application, snapshot, too_large
from .exercise import exercise


class Functions:
    def __init__(self, describer: Describer, emit: Emit) -> None:
        self._describer, self._emit, self._signatures = describer, emit, Signatures(MOST_DIFFERENTIATED)
        self.applied: list[tuple[type, Application]] = []
        self._is_paused = False
        self._with_ops: set[str] = set()

    @property
    def capped(self) -> list[str]:
        return [name for name in self._signatures.capped if name in self._with_ops]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """`apply` is native and often bound at import, so it is each `forward` that is replaced."""
        forwards = {function: function.forward for function in _subclasses(torch.autograd.Function)}
        with contextlib.ExitStack() as stack:
            for function, forward in forwards.items():
                if inspect.isfunction(forward) and not function.__module__.startswith("torch."):
                    stack.enter_context(mock.patch.object(function, "forward", self._recording(function, forward)))
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def _recording(self, function: Any, forward: Callable[..., Any]) -> object:
        takes_context = function.setup_context is torch.autograd.Function.setup_context
        parameters = inspect.signature(forward).parameters.values()
        names = [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD][takes_context:]

        @functools.wraps(forward)
        def record(*args: Any, **kwargs: Any) -> Any:
            given = enumerate(args[takes_context:])
            arguments = {names[at] if at < len(names) else f"args[{at}]": value for at, value in given}
            if kwargs or self._is_paused or not self._signatures.admits(function.__qualname__, arguments):
                return forward(*args, **kwargs)
            before, name = snapshot(arguments), function.__qualname__
            with Census() as census:
                result = forward(*args)
            if census.ops and before is None:
                self._emit(too_large(name))
            elif census.ops and before is not None:
                self._with_ops.add(name)
                stack = self._describer.stack_beneath(exercise.__code__)
                describe = functools.partial(self._describe, function, before, stack)
                application = Application(
                    name, lambda given: function.apply(*given.values()), before, describe, census.ops
                )
                self.applied.append((function, application))
            return result

        return staticmethod(record)

    def _describe(self, function: Any, arguments: dict[str, Any], stack: tuple[Frame, ...]) -> OpCall:
        forward, backward = map(self._describer.definition, (function.forward, function.backward))
        op = Op(function.__qualname__, definition=forward, backward=backward, module=function.__module__)
        return OpCall(op, stack, as_arguments(arguments, ()), Variation())


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
