"""The way from an op to its kernel past the dispatcher: whether this torch allows it, and for which dispatch keys."""

import functools
import operator
import os
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..version import release
from . import native
from .schemas import REQUIRED, Schema, native_type, suits_fast_path

Kernel = Callable[..., object]
Route = tuple[int, Kernel | None, Kernel]
"""The dispatch keys that would only pass a call on, the kernel that it would reach, and `_finish` for that kernel."""

SWITCH = "COMPILECHECK_FAST_PATH"
_NEEDED = (
    "_C._dispatch_has_kernel_for_dispatch_key",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._dynamo.eval_frame.set_eval_frame",
    "DispatchKeySet.raw_repr",
    "Tensor._cdata",
    "library._impls",
)
_BACKENDS = {"cpu": "CPU", "cuda": "CUDA", "xpu": "XPU", "mps": "MPS"}
# Before, the in-place operations within a mutating op's body left version counters alone.
_BODY_COUNTS_VERSIONS = release(torch.__version__) >= (2, 13)
_finished = threading.local()


def obstacle() -> str | None:
    """Why there is no fast path in this process, if there is none."""
    found = _module()
    return found if isinstance(found, str) else None


@functools.cache
def _module() -> Any:
    """The native module, or the obstacle."""
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH}=0 is set"
    try:
        for path in _NEEDED:
            try:
                operator.attrgetter(path)(torch)
            except AttributeError:
                raise native.Unavailable(f"torch {torch.__version__} has no torch.{path}") from None
        module = native.load()
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            example = torch.Tensor()
        types = torch.Tensor, torch.nn.Parameter, torch.Size, torch.dtype, torch.device
        module.start(*types, torch.library._impls, torch._C._dynamo.eval_frame.set_eval_frame, example, example._cdata)
    except (native.Unavailable, AttributeError, RuntimeError, TypeError) as error:
        message = f"compilecheck's ops work, but without their fast path: {error}. {SWITCH}=0 silences this."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return str(error)
    return module


def serves(schema: Schema) -> bool:
    return suits_fast_path(schema) and not obstacle()


class FastPath:
    """The native `call` asks this object for its `routes`, and gives `dispatch` each call that has none."""

    def __init__(self, overload: Any, schema: Schema) -> None:
        self._overload, self.dispatch = overload, overload._op
        self._kernels: Mapping[str | None, Kernel | None] = {}
        self._native = _module()
        arguments = [
            (sys.intern(one.name), native_type(one.type), one.mutated, *[one.default] * (one.default is not REQUIRED))
            for one in schema.arguments
        ]
        keywords = tuple(sys.intern(one.name) for one in schema.arguments if one.keyword_only)
        counts_versions = _BODY_COUNTS_VERSIONS or not any(one.mutated for one in schema.arguments)
        self.call = self._native.make(self, arguments, keywords, [*map(native_type, schema.returns)], counts_versions)

    def use(self, kernels: Mapping[str | None, Kernel | None]) -> None:
        """By device type, with `None` for any other device. A kernel of `None` needs the dispatcher."""
        self._kernels = kernels
        self._native.forget_routes(self.call)

    def notice_overrides(self, library: Any) -> None:
        """`torch.library` lists what is registered. Off that list, a kernel's replacement is a change to it."""
        torch.library._impls.difference_update(library._op_impls)

    def routes(self) -> list[Route]:
        routes: list[Route] = []
        for device, backend in _BACKENDS.items() if self._kernels else ():
            ours = (backend, "CompositeExplicitAutograd", "Autograd", "ADInplaceOrView")
            is_replaced = any(
                f"{self._overload.name().replace('::', '/')}/{key}" in torch.library._impls for key in ours
            )
            on_the_way = [
                "BackendSelect",
                *(role + name for role in ("Autograd", "Autocast") for name in ("CPU", backend)),
            ]
            is_taken = any(map(self._has_kernel, ("BackendSelect", "AutogradCPU", f"Autograd{backend}")))
            is_foreign = device not in self._kernels and self._has_kernel(backend)
            kernel = (
                None if is_replaced or is_taken or is_foreign else self._kernels.get(device, self._kernels.get(None))
            )
            harmless = _keys(
                "CPU", backend, "ADInplaceOrView", *(key for key in on_the_way if not self._has_kernel(key))
            )
            routes.append((harmless.raw_repr(), kernel, functools.partial(self._finish, _keys(backend))))
        return routes

    def _has_kernel(self, key: str) -> bool:
        return bool(
            torch._C._dispatch_has_kernel_for_dispatch_key(self._overload.name(), getattr(torch.DispatchKey, key))
        )

    def _finish(self, keys: Any, result: object, /, *args: object, **kwargs: object) -> object:
        """Have torch convert or refuse an unusual result, without running the kernel a second time."""
        expected = len(self._overload._schema.returns)
        if expected > 1 and isinstance(result, tuple | list) and len(result) != expected:  # torch may crash on this
            raise RuntimeError(f"{self._overload.name()} returned {len(result)} values, and its schema has {expected}")
        _finished.results = [result]
        try:
            return self._overload.redispatch(keys, *args, **kwargs)
        finally:
            _finished.results = None


def run_unless_finished(kernel: Kernel, /, *args: object, **kwargs: object) -> object:
    """What the dispatcher is given in place of a kernel."""
    results = getattr(_finished, "results", None)
    return results.pop() if results else kernel(*args, **kwargs)


def _keys(*names: str) -> Any:
    return functools.reduce(operator.or_, (torch.DispatchKeySet(getattr(torch.DispatchKey, name)) for name in names))
