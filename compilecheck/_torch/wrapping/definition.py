"""Extends torch's `CustomOpDef` with a fast path past the dispatcher. torch's own code still registers the op."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef, custom_op  # a program may replace `torch.library`'s
from torch._library.simple_registry import singleton

from ..own_code import never_a_frame, with_own_code
from . import fast_path, graph_caches, inductor, written_views
from .fast_path import FastPath, Kernel
from .schemas import Schema, schema_of

D = TypeVar("D", bound="Definition")
DeviceTypes = str | Iterable[str] | None

_CHANGE_THE_GRAPH = ("_abstract_fn", "_backward_fn", "_setup_context_fn", "_vmap_fn", "_casts")


class Definition(CustomOpDef):  # type: ignore[misc]
    @classmethod
    def create(cls: type[D], name: str, function: Kernel, device_types: DeviceTypes, **options: Any) -> D:
        earlier = OPDEFS.get(name)
        devices = _listed(device_types)
        # Given a list, torch before 2.16 runs the last device's kernel on all of them; so the rest come singly.
        op: D = custom_op(name, function, device_types=next(iter(devices), ()), **options)
        schema = schema_of(op._opoverload)
        is_fast = fast_path.serves(schema)
        if not is_fast and len(devices) > 1:
            op = custom_op(name, function, device_types=devices, **options)
        op.__class__ = cls
        op._start(schema, is_fast)
        if op._opoverload._schema.is_mutable:
            op._lib._registration_handles.append(written_views.protect(op._opoverload))
        if is_fast:
            Definition.register_kernel(op, devices, function)
        if isinstance(earlier, Definition):
            op._take_over_from(earlier)
        return op

    def _start(self, schema: Schema, is_fast: bool) -> None:
        self._arguments = schema
        self._traced_in: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
        self._kernels: dict[str | None, Kernel] = {}
        self._casts: dict[str, torch.dtype] = {}
        self._aliases: list[weakref.ref[Definition]] = [weakref.ref(self)]
        self._entry = with_own_code(lambda *args, **kwargs: self(*args, **kwargs))
        self._fast = FastPath(self._opoverload, schema, self._lib) if is_fast else None
        if self._fast:
            self._opoverload._op = self._fast.call  # graphs call the overload, so it takes the fast path too
        self._call: Kernel = self._fast.call if self._fast else self._opoverload

    def _set_source(self, frame: FrameType) -> None:
        """Make torch's errors name the user's line that defined the op, instead of a line of ours."""
        singleton.find(self._qualname).fake_impl.kernel.source = f"{frame.f_code.co_filename}:{frame.f_lineno}"

    def _take_over_from(self, earlier: "Definition") -> None:
        """Take over from an op that torch has just dropped, since a module that imported it still holds it."""
        earlier._drop_graphs()
        if earlier._fast:
            earlier._fast.dispatch = self._opoverload
        for reference in earlier._aliases:
            if (alias := reference()) is not None:
                alias.__dict__, alias.__class__ = self.__dict__, type(self)
                self._aliases.append(reference)

    @never_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs) if kwargs else self._call(*args)

    def _traced(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._opoverload(*args, **kwargs)

    __call__._torchdynamo_inline = _traced  # type: ignore[attr-defined]

    # `torch.compile(op)` follows these two. It would otherwise use a wrapper of torch's, with one limit for all ops.
    # They are properties because `functools.wraps` copies attributes.
    @property
    def _torchdynamo_orig_callable(self) -> Kernel:
        return self._entry

    @property
    def _torchdynamo_wrapper_id(self) -> int:
        return id(self)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in _CHANGE_THE_GRAPH:
            self._drop_graphs()
        if name in ("_backward_fn", "_setup_context_fn") and self._fast:
            self._fast.use_autograd(self._backward_fn, self._setup_context_fn)

    def _drop_graphs(self) -> None:
        """Drop the graphs that call this op, since Dynamo guards only its identity and not its definition."""
        while self._traced_in:
            torch._C._dynamo.eval_frame.reset_code(self._traced_in.popitem()[1])

    @property
    def _abstract_fn(self) -> Kernel | None:
        """Return the fake. torch reads it whenever it traces the op, and so before it looks in its graph caches."""
        if "torch._dynamo" in sys.modules:  # otherwise nothing is being compiled
            graph_caches.extend_keys(_digest)
            inductor.shorten_calls()
            if translator := getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None):
                self._traced_in[id(translator.f_code)] = translator.f_code
        fake: Kernel | None = vars(self)["_abstract_fn"]
        return fake

    @_abstract_fn.setter
    def _abstract_fn(self, fake: Kernel | None) -> None:
        self.__dict__["_abstract_fn"] = fake

    def _recipe(self) -> tuple[object, ...]:
        """Return all that a compiled graph takes from the op. That excludes the kernel, which it calls by name."""
        registered = (vars(self)[name] for name in _CHANGE_THE_GRAPH)
        rules = written_views.__name__, self._torch_dispatch_fns  # a graph that was traced without ours may be wrong
        return str(self._opoverload._schema), str(self._opoverload.tags), *registered, *rules

    def _digest(self, strings: Sequence[str]) -> str | None:
        """Hash what a graph takes from a call with these strings among its arguments. `None` means no safe key."""
        raise NotImplementedError

    def _has_dispatch_rules(self) -> bool:
        return bool(self._vmap_fn or self._torch_dispatch_fns)

    def register_autocast(self, device_type: str, cast_inputs: torch.dtype) -> Any:
        registered = super().register_autocast(device_type, cast_inputs)
        self._casts = {**self._casts, device_type: cast_inputs}
        return registered

    def register_kernel(self, device_types: DeviceTypes, fn: Kernel | None = None, /) -> Any:
        if fn is None:
            return functools.partial(self.register_kernel, device_types)
        if self._fast is None:
            return super().register_kernel(device_types, fn)
        for device in _listed(device_types):
            super().register_kernel(device, functools.partial(fast_path.run_unless_finished, fn))
            self._kernels[device] = fn
        self._offer_kernels()
        return fn

    @contextlib.contextmanager
    def set_kernel_enabled(self, device_type: str, enabled: bool = True) -> Iterator[None]:
        try:
            with super().set_kernel_enabled(device_type, enabled):
                self._offer_kernels()
                yield
        finally:
            self._offer_kernels()

    def _offer_kernels(self) -> None:
        if self._fast:
            disabled = self._disabled_kernel
            self._fast.use({device: None if device in disabled else fn for device, fn in self._kernels.items()})


def _listed(device_types: DeviceTypes) -> list[Any]:
    return [device_types] if device_types is None or isinstance(device_types, str) else list(device_types)


def defined(name: str) -> Definition | None:
    op = OPDEFS.get(name)
    return op if isinstance(op, Definition) else None


def overloads_of(name: str) -> list[Definition]:
    """Return our op of this name and, for a name without an overload, all its overloads."""
    names = sorted(known for known in list(OPDEFS) if name in (known, known.partition(".")[0]))
    return list(filter(None, map(defined, names)))


def _digest(name: str, strings: Sequence[str]) -> str | None:
    digests = [op._digest(strings) for op in overloads_of(name)]
    return None if None in digests else "".join(filter(None, digests))
