"""Intercepts and replays the forward and the backward of an `autograd.Function`, each as a kernel of its own."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from .._torch.autograd import function_of_node
from .._torch.dispatch import Arguments
from ..model.kernels import Label
from ..values.copying import map_tensors
from .call import FunctionCall, labelled_tensors
from .memory import Allocations

SAVED, CONTEXT = "saved_tensors", "ctx_"
"""Among a backward's arguments, these name the saved tensors, and begin the name of each other attribute of `ctx`."""


class Context(torch.autograd.function.FunctionCtx):  # type: ignore[misc]
    """Stands in for autograd's `ctx`."""

    to_save: tuple[torch.Tensor | None, ...] = ()
    dirty_tensors: tuple[torch.Tensor, ...] = ()
    materialize_grads = True

    @property
    def saved_tensors(self) -> tuple[torch.Tensor | None, ...]:
        return self.to_save


def takes_context(function: Any) -> bool:
    return function.setup_context is torch.autograd.Function.setup_context


def run_forward(function: Any, ctx: Context, args: Sequence[Any]) -> Any:
    if takes_context(function):
        return function.forward(ctx, *args)
    result = function.forward(*args)
    function.setup_context(ctx, tuple(args), result)
    return result


@dataclass(frozen=True)
class ForwardCall(FunctionCall):
    """Its `kernel` is the Function. Its tensors need no gradients, and `wants` names the arguments that did."""

    wants: frozenset[str] = frozenset()

    @property
    def name(self) -> str:
        return f"{self.kernel.__qualname__}.forward"

    def launch(self, allocations: Allocations, arguments: Arguments) -> Any:
        return self.launch_with(Context(), allocations, arguments)

    def launch_with(self, ctx: Any, allocations: Allocations, arguments: Arguments) -> Any:
        ctx.needs_input_grad = tuple(name in self.wants for name in arguments)
        args = [value.detach().requires_grad_() if name in self.wants else value for name, value in arguments.items()]
        with allocations, torch.no_grad():
            return map_tensors(torch.Tensor.detach, run_forward(self.kernel, ctx, args))

    def marked_dirty(self, allocations: Allocations) -> set[Label]:
        arguments, _ = self.copies(0, 0)
        self.launch_with(ctx := Context(), allocations, arguments)
        addresses = {tensor.data_ptr() for tensor in ctx.dirty_tensors}
        return {label for label, tensor in labelled_tensors(arguments).items() if tensor.data_ptr() in addresses}


@dataclass(frozen=True)
class BackwardCall(FunctionCall):
    """Its arguments are the incoming gradients, then the saved tensors, and then the other attributes of `ctx`."""

    from_caller: frozenset[Label] = frozenset()
    """These tensors have a layout that the Function did not choose."""

    @property
    def name(self) -> str:
        return f"{self.kernel.__qualname__}.backward"

    @property
    def strided(self) -> list[Label]:
        saved = super().strided
        tensors = ((label, tensor) for label, tensor in self.tensors.items() if label in self.from_caller)
        return [label for label, tensor in tensors if label in saved or not (is_kept(label) or tensor.is_contiguous())]

    def launch(self, allocations: Allocations, arguments: Arguments) -> Any:
        with allocations, torch.no_grad():
            return self.kernel.backward(*unpacked(arguments))


def is_kept(label: Label) -> bool:
    """Return whether a backward has the tensor from `ctx`, and not as an incoming gradient."""
    return label.parameter == SAVED or label.parameter.startswith(CONTEXT)


def unpacked(arguments: Mapping[str, Any]) -> list[Any]:
    """Return a `ctx` and the incoming gradients, for a backward's arguments."""
    ctx: Any = Context()
    vars(ctx).update({name.removeprefix(CONTEXT): kept for name, kept in arguments.items() if name.startswith(CONTEXT)})
    ctx.to_save = tuple(arguments[SAVED])
    return [ctx, *(value for name, value in arguments.items() if name != SAVED and not name.startswith(CONTEXT))]


Proceed = Callable[[Arguments], Any]
OnPass = Callable[[Any, Arguments, Proceed], Any]
"""Gets the Function, the named arguments of one of its passes, and a function that runs the pass on such arguments."""


def autograd_functions() -> list[Any]:
    """Return each Function whose passes are written in Python."""
    found = [torch.autograd.Function]
    for kind in found:  # it grows as it goes
        found += kind.__subclasses__()
    return [
        kind for kind in dict.fromkeys(found) if inspect.isfunction(kind.forward) and inspect.isfunction(kind.backward)
    ]


@contextlib.contextmanager
def passes_intercepted(functions: Iterable[Any], on_forward: OnPass, on_backward: OnPass | None) -> Iterator[None]:
    """Replace each `forward` and `backward`, since `apply` is native and often bound at import."""
    patches = [mock.patch.object(kind, "forward", _forward_of(kind, on_forward)) for kind in functions]
    if on_backward:
        patches += [mock.patch.object(kind, "backward", _backward_of(kind, on_backward)) for kind in functions]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


def _forward_of(function: Any, on_forward: OnPass) -> object:
    forward, skipped = function.forward, int(takes_context(function))

    @functools.wraps(forward)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        # Anything else is a replay, or the code calls it as a plain function.
        if kwargs or (skipped and not _is_context_of(function, args[0])):
            return forward(*args, **kwargs)
        named = _named(forward, args, skipped)
        return on_forward(function, named, lambda given: forward(*args[:skipped], *given.values()))

    return staticmethod(intercepted)


def _backward_of(function: Any, on_backward: OnPass) -> object:
    backward = function.backward

    @functools.wraps(backward)
    def intercepted(ctx: Any, *gradients: Any, **kwargs: Any) -> Any:
        if kwargs or not _is_context_of(function, ctx):
            return backward(ctx, *gradients, **kwargs)
        kept = {CONTEXT + name: value for name, value in vars(ctx).items()}
        kept[f"{CONTEXT}needs_input_grad"] = ctx.needs_input_grad
        # A checkpoint lets the saved tensors be read only once, so the real call gets a stand-in too.
        arguments = {**_named(backward, (ctx, *gradients), 1), SAVED: list(ctx.saved_tensors), **kept}
        return on_backward(function, arguments, lambda given: backward(*unpacked(given)))

    return staticmethod(intercepted)


def _is_context_of(function: Any, ctx: object) -> bool:
    return function_of_node(ctx) is function


def _named(function: Callable[..., Any], args: Sequence[Any], skipped: int) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    names = [param.name for param in parameters if param.kind is param.POSITIONAL_OR_KEYWORD]
    return {names[at] if at < len(names) else f"arg{at}": args[at] for at in range(skipped, len(args))}
