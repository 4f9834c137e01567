"""Intercepts calls at the dispatcher, and runs an op's kernel or its fake by itself."""

import functools
import itertools
import operator
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._C import DispatchKey
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

from .custom_ops import is_foreign

Overload = Any
Arguments = Mapping[str, Any]
"""Holds an op's arguments by name, in the schema's order."""

_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "symm_mem")
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Interceptor(TorchDispatchMode):  # type: ignore[misc]
    """Sees each call below autograd. Inside its methods, calls go on to whichever mode was entered before it."""

    supports_higher_order_operators = True

    def on_custom_op(self, op: Overload, arguments: Arguments) -> Any:
        return call(op, arguments)

    def on_torch_op(self, op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def on_higher_order_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def inside(self, op: Overload, arguments: Arguments) -> Any:
        """Call the op, and see what its kernel calls."""
        tensors = [leaf for leaf in _pytree.tree_leaves(dict(arguments)) if isinstance(leaf, torch.Tensor)]
        if any(type(tensor) not in _PLAIN for tensor in tensors):
            return call(op, arguments)
        # Unlike a call, `redispatch` does not pass over a key for which the op has no kernel.
        selects = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "BackendSelect")
        start = torch.DispatchKeySet(DispatchKey.BackendSelect if selects else DispatchKey.Undefined)
        keys = functools.reduce(operator.or_, map(torch._C._dispatch_keys, tensors), start)
        args, kwargs = split(op, arguments)
        with self:
            return op.redispatch(keys & torch._C._dispatch_keyset_full_after(DispatchKey.Python), *args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            return self.on_higher_order_op(op, args, kwargs)
        if not is_foreign(op.name()):
            return self.on_torch_op(op, args, kwargs)
        if is_composite(op):  # only inference mode lets one get this far; the compiler sees its parts
            with self:
                return op.decompose(*args, **kwargs)
        return self.on_custom_op(op, named(op, args, kwargs))


def unobserved() -> AbstractContextManager[object]:
    """Return a context that hides our own calls from the dispatch modes that watch the target."""
    context: AbstractContextManager[object] = _disable_current_modes()
    return context


def autocast_around(op: Overload) -> dict[str, torch.dtype]:
    """Return the autocast that the op's kernel would run under, by device, if no dispatch mode had got the call.

    A dispatch mode turns autocast off inside each op, as compiled code does, and so does an op's own autocast rule.
    """
    with torch.overrides.enable_reentrant_dispatch():
        devices = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return {
        device: torch.get_autocast_dtype(device) for device in devices if not has_kernel(f"Autocast{device.upper()}")
    }


def named(op: Overload, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by name, with the defaults that the dispatcher leaves out."""
    declared = op._schema.arguments
    given = {**dict(zip((arg.name for arg in declared), args, strict=False)), **kwargs}
    return {arg.name: given.get(arg.name, arg.default_value) for arg in declared}


def keyword_only(op: Overload) -> set[str]:
    return {arg.name for arg in op._schema.arguments if arg.kwarg_only}


def defaults(op: Overload) -> dict[str, str]:
    return {arg.name: repr(arg.default_value) for arg in op._schema.arguments if arg.has_default_value()}


def split(op: Overload, arguments: Arguments) -> tuple[list[Any], dict[str, Any]]:
    keywords = keyword_only(op)
    positional = [value for name, value in arguments.items() if name not in keywords]
    return positional, {name: value for name, value in arguments.items() if name in keywords}


def call(op: Overload, arguments: Arguments) -> Any:
    args, kwargs = split(op, arguments)
    return op(*args, **kwargs)


def declared_writes(op: Overload) -> tuple[str, ...]:
    return tuple(arg.name for arg in op._schema.arguments if arg.alias_info and arg.alias_info.is_write)


def declares_aliases(op: Overload) -> bool:
    return any(returned.alias_info for returned in op._schema.returns)


def is_composite(op: Overload) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"))


def is_collective(op: Overload) -> bool:
    return op.namespace in _COLLECTIVES


def has_tag(op: Overload, name: str) -> bool:
    return getattr(torch.Tag, name, None) in op.tags


def is_refused_alias(error: BaseException) -> bool:
    """Return whether `custom_op` refused a kernel that returned an input. Only the RuntimeError's text tells."""
    return isinstance(error, RuntimeError) and "must not also be an input" in str(error)


def is_failed_check(error: BaseException) -> bool:
    """Return whether a `torch._check` outside torch's own code raised the error."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    callers = (caller for caller, frame in itertools.pairwise(frames) if frame.f_code is torch._check.__code__)
    return any(caller.f_globals.get("__name__", "").partition(".")[0] != "torch" for caller in callers)


def storage_of(tensor: torch.Tensor) -> int:
    """Return an id of the tensor's storage, which is equal for tensors that are views of one another."""
    return int(tensor.untyped_storage()._cdata)


class FakeOutput:
    """Describes an output of a fake. A size or stride that depends on the data is `None`."""

    def __init__(self, fake: torch.Tensor) -> None:
        self.shape, self.strides = _known(fake.shape), _known(fake.stride())
        self.dtype, self.device = fake.dtype, fake.device


def _known(numbers: Iterable[object]) -> tuple[int | None, ...]:
    return tuple(number if type(number) is int else None for number in numbers)


def run_fake(op: Overload, arguments: Arguments, *, is_symbolic: bool = False) -> Any:
    """Return the fake's result, with a `FakeOutput` for each tensor."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, allow_fallback_kernels=False)
    mode.cache_enabled = False  # its key misses a fake that has been replaced
    fakes = _map_tensors(
        lambda tensor: mode.from_tensor(tensor.detach(), static_shapes=not is_symbolic), dict(arguments)
    )
    with mode, enable_python_dispatcher():  # as in a compile; some of torch's C++ cannot take symbolic sizes
        return _map_tensors(FakeOutput, call(op, fakes))


def _map_tensors(convert: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, convert, value)
