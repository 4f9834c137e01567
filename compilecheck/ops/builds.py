"""Builds each kernel of an op once, and runs its post-load hooks before it is handed out."""

import copy
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._torch.wrapping import streams
from .constants import Record
from .keeping import keep
from .keys.kinds import Identity

Hook = Callable[..., object]
Ready = tuple[Any, Callable[[], int], Callable[[], int] | None]
"""Holds a kernel, a function that gives the current stream, and one for the current device if there are several."""


@dataclass
class _Run:
    lock: threading.RLock = field(default_factory=threading.RLock)
    started: bool = False
    finished: bool = False
    error: BaseException | None = None


_runs: dict[Hashable, _Run] = {}


def run_once(hooks: Sequence[Hook], modules: Iterable[object], device: Any, op: str) -> None:
    """Run each hook once on each module, and raise unless all of them have succeeded."""
    loaded = [module for module in modules if module is not None]
    if not loaded:
        raise RuntimeError(f"{op} has post-load hooks, but nothing was loaded to run them on, so it is not launched")
    for module in loaded:
        for hook in hooks:
            _run(hook, module, device, op)


def _run(hook: Hook, module: object, device: Any, op: str) -> None:
    identity = module if isinstance(module, int) else Identity(module)
    key = (hook if isinstance(hook, Hashable) else Identity(hook), identity, device)
    run = _runs.setdefault(key, _Run())
    with run.lock:
        if run.started and not run.finished:
            state = "failed on this kernel" if run.error else "is still running"
            name = getattr(hook, "__qualname__", repr(hook))
            raise RuntimeError(f"{op} is not launched: its post-load hook {name} {state}") from run.error
        if run.started:
            return
        run.started = True
        if isinstance(identity, Identity) and identity.is_weak:
            weakref.finalize(module, _runs.pop, key, None).atexit = False
        try:
            hook(module, **({"device": device} if _takes_device(hook) else {}))
        except BaseException as error:
            # Its traceback would keep the tensors of this call for as long as the kernel lives.
            run.error = copy.copy(error) if type(error).__module__ == "builtins" else RuntimeError(repr(error))
            raise
        run.finished = True


def _takes_device(hook: Hook) -> bool:
    try:
        return "device" in list(inspect.signature(hook).parameters)[1:]
    except ValueError:
        return False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_runs.clear)


class _Variant:
    """Holds the kernel of one key. It has a lock of its own, so that other variants need not wait for its build."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.kernel: Any = None
        self.hooks_run = 0


class Builds:
    def __init__(
        self, op: str, build: Callable[..., Any], does_build: bool, modules: Callable[[Any], Iterable[object]] | None
    ) -> None:
        self._op, self._build, self._does_build, self._modules = op, build, does_build, modules
        self.hooks: list[Hook] = []
        self.ready: dict[Hashable, Ready] = {}
        """Each launch reads this without a lock. It holds no kernels that were built for an object."""
        self._variants: dict[Hashable, Callable[[], _Variant | None]] = {}
        self._adding = threading.RLock()
        _all.add(self)

    def add_hook(self, hook: Hook) -> None:
        if not callable(hook):
            raise TypeError(f"{self._op}: a post-load hook must be callable, and {hook!r} is not")
        if hook not in self.hooks:
            self.hooks.append(hook)
            self.ready.clear()

    def prepare(
        self, key: Hashable, device: Any, arguments: Callable[[], dict[str, Any]], constants: Sequence[Record]
    ) -> Ready:
        """Return the kernel for this key, built and loaded. `constants` are those that the builder takes."""
        objects = [found for record in constants for found in record.snapshot.objects]
        variant = self._variant(key, [found.get() for found in objects])
        if variant.kernel is None or variant.hooks_run < len(self.hooks):
            self._load(variant, device, arguments)
        ready = variant.kernel, streams.stream_reader(device), streams.current_device_reader(device)
        if not objects:
            self.ready[key] = ready
        return ready

    def _variant(self, key: Hashable, objects: Sequence[object]) -> _Variant:
        with self._adding:
            variant = self._variants[key]() if key in self._variants else None
            if variant is None:
                variant = _Variant()
                self._variants[key] = keep(variant, objects, self, key)
                for value in objects:
                    if type(value).__weakrefoffset__:
                        weakref.finalize(value, _forget, weakref.ref(self), key).atexit = False
            return variant

    def _load(self, variant: _Variant, device: Any, arguments: Callable[[], dict[str, Any]]) -> None:
        with streams.made_current(device):
            if (self._does_build or self.hooks) and streams.is_capturing(device):
                raise RuntimeError(
                    f"{self._op} has no kernel ready for these arguments, and cannot build or load one while a CUDA "
                    "graph is being captured. Call the op, or its `warm_up`, with such arguments before the capture."
                )
            with variant.lock:
                kernel, variant.kernel = variant.kernel, None  # a kernel whose hook fails is built again
                if kernel is None:
                    kernel = self._build(**arguments())
                current = list(self.hooks)
                if current:
                    modules = self._modules(kernel) if self._modules and kernel is not None else [kernel]
                    run_once(current, modules or (), device, self._op)
                if kernel is None:
                    raise RuntimeError(f"{self._op}: the builder returned None instead of a kernel")
                variant.kernel, variant.hooks_run = kernel, len(current)

    def _after_fork(self) -> None:
        """Reset after a fork: a thread that is gone may have held a lock, and each process runs the hooks itself."""
        self._adding = threading.RLock()
        self.ready.clear()
        for variant in filter(None, (reference() for reference in list(self._variants.values()))):
            variant.lock, variant.hooks_run = threading.RLock(), 0


def _forget(builds: "weakref.ref[Builds]", key: Hashable) -> None:
    if alive := builds():
        alive._variants.pop(key, None)


_all: weakref.WeakSet[Builds] = weakref.WeakSet()


def _start_afresh() -> None:
    for builds in _all:
        builds._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
