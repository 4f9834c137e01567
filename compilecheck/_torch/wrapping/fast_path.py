"""Decides whether this torch lets an op call its kernel without the dispatcher, and for which dispatch keys."""

import collections
import functools
import operator
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._library.utils import fill_defaults

from ..version import release
from . import native
from .schemas import REQUIRED, Schema, is_list_of_tensors, native_type, suits_fast_path

Kernel = Callable[..., object]
Route = tuple[int, Kernel | None, Kernel, Kernel | None]
"""Holds the dispatch keys that only pass a call on, the kernel that it would reach, that kernel's `_finish`, and the
`apply` for a call that autograd records."""

SWITCH = "COMPILECHECK_FAST_PATH"
_NEEDED = (
    "_C._dispatch_dump",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._dynamo.eval_frame.set_eval_frame",
    "DispatchKeySet.raw_repr",
    "Tensor._cdata",
)
_BACKENDS = {"cpu": "CPU", "cuda": "CUDA", "xpu": "XPU", "mps": "MPS"}
_ALIAS_KEYS = (
    "Autograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
    "CompositeImplicitAutograd",
)
# Before, the in-place operations within a mutating op's body left version counters alone.
_BODY_COUNTS_VERSIONS = release(torch.__version__) >= (2, 13)
_finished = threading.local()


def obstacle() -> str | None:
    """Return why there is no fast path in this process, if there is none."""
    found = _module()
    return found if isinstance(found, str) else None


@functools.cache
def _module() -> Any:
    """Return the native module, or the reason why it is unavailable."""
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
        module.start(*types, torch._C._dynamo.eval_frame.set_eval_frame, example, example._cdata)
    except (native.Unavailable, AttributeError, RuntimeError, TypeError) as error:
        message = f"compilecheck's ops work, but without their fast path: {error}. {SWITCH}=0 silences this."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return str(error)
    return module


def serves(schema: Schema) -> bool:
    return suits_fast_path(schema) and not obstacle()


class FastPath:
    """Holds the `routes` that the native `call` takes to a kernel, and the `dispatch` for calls that have none."""

    def __init__(self, overload: Any, schema: Schema, library: Any) -> None:
        self._overload, self.dispatch, self._library = overload, overload._op, library
        self._kernels: Mapping[str | None, Kernel | None] = {}
        self._schema, self._native = schema, _module()
        self._apply: Kernel | None = None
        arguments = [
            (sys.intern(arg.name), native_type(arg.type), arg.mutated, *[arg.default] * (arg.default is not REQUIRED))
            for arg in schema.arguments
        ]
        positional = sum(not argument.keyword_only for argument in schema.arguments)
        counts_versions = _BODY_COUNTS_VERSIONS or not any(argument.mutated for argument in schema.arguments)
        self.call = self._native.make(self, arguments, positional, [*map(native_type, schema.returns)], counts_versions)
        # torch registers up to two kernels for this key, and one for any other.
        self._own_inplace_kernels = self._kernel_counts()["ADInplaceOrView"]
        watched = {key for backend in _BACKENDS.values() for key in (backend, *_keys_before(backend))}
        numbers = [int(getattr(torch.DispatchKey, key)) for key in watched]
        self._native.watch_table(self.call, overload._schema.name, overload._schema.overload_name, numbers)
        library._registration_handles.append(self)

    def destroy(self) -> None:
        """Turn the fast path off. torch calls this as it removes the op, whose dispatch table is then unreadable."""
        self._kernels = {}
        self._native.watch_table(self.call, "", "", [])

    def use(self, kernels: Mapping[str | None, Kernel | None]) -> None:
        """Set the kernels by device type, with `None` for any other device. A kernel of `None` needs the dispatcher."""
        self._kernels = kernels
        self._native.forget_routes(self.call)

    def use_autograd(self, backward: Kernel | None, setup_context: Kernel | None) -> None:
        """Record calls with an `autograd.Function` of our own. torch's goes through the dispatcher a second time."""
        types = (*(argument.type for argument in self._schema.arguments), *self._schema.returns)
        is_simple = not any(argument.keyword_only or argument.mutated for argument in self._schema.arguments)
        suits = backward is not None and is_simple and not any(map(is_list_of_tensors, types))
        self._apply = self._function_for(backward, setup_context) if suits else None
        self._native.forget_routes(self.call)

    def _function_for(self, backward: Any, setup_context: Kernel | None) -> Kernel:
        call, overload, schema = self.call, self._overload, self._overload._schema
        count = len(schema.arguments)

        def forward(ctx: Any, *args: object) -> object:
            output = call(*args)
            if setup_context:
                inputs = args if len(args) == count else fill_defaults(schema, args, {})[0]
                setup_context(ctx=ctx, inputs=inputs, output=output)
            return output

        name = f"GeneratedBackwardFor_{overload._namespace}_{overload._opname}_{overload._overloadname}"
        passes = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(name, (torch.autograd.Function,), passes)
        # `Function.apply` only prepares for `torch.func`, whose calls never take the fast path.
        apply: Kernel = super(torch.autograd.Function, function).apply  # type: ignore[misc]
        return apply

    def routes(self) -> list[Route]:
        counts = self._kernel_counts()
        own = collections.Counter(name.rpartition("/")[2] for name in self._library._op_impls)
        own["ADInplaceOrView"] = self._own_inplace_kernels
        foreign = counts - own
        routes: list[Route] = []
        for device, backend in _BACKENDS.items():
            before = _keys_before(backend)
            autocast_rules = {key for key in before if key.startswith("Autocast") and counts[key]}
            passed = [key for key in before if key not in autocast_rules]
            is_overridden = any(foreign[key] for key in (backend, *passed, *_ALIAS_KEYS))
            kernel = None if is_overridden else self._kernels.get(device, self._kernels.get(None))
            harmless = _keys("CPU", backend, *passed)
            routes.append((harmless.raw_repr(), kernel, functools.partial(self._finish, _keys(backend)), self._apply))
        return routes

    def _kernel_counts(self) -> collections.Counter[str]:
        """Count the kernels for each dispatch key. Only the dispatcher's dump shows those that were overridden."""
        dump = torch._C._dispatch_dump(self._overload.name())
        return collections.Counter(re.findall(r"^(\w+)(?:\[alias\])?(?: \(inactive\))?: ", dump, re.MULTILINE))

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
    """Run the kernel, unless `_finish` already has its result. The dispatcher gets this in place of the kernel."""
    results = getattr(_finished, "results", None)
    return results.pop() if results else kernel(*args, **kwargs)


def _keys_before(backend: str) -> list[str]:
    """Return the dispatch keys that a call with plain tensors can meet before the backend's kernel."""
    by_backend = (role + name for role in ("Autograd", "Autocast") for name in ("CPU", backend))
    return ["BackendSelect", "ADInplaceOrView", *by_backend]


def _keys(*names: str) -> Any:
    return functools.reduce(operator.or_, (torch.DispatchKeySet(getattr(torch.DispatchKey, name)) for name in names))
