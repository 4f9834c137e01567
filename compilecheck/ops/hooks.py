"""Post-load hooks: each runs once for each loaded module and device, in each process."""

import copy
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .keys.kinds import Identity

Hook = Callable[..., object]


@dataclass
class _Run:
    lock: threading.RLock = field(default_factory=threading.RLock)
    started: bool = False
    finished: bool = False
    error: BaseException | None = None


_runs: dict[Hashable, _Run] = {}


def run_once(hooks: Sequence[Hook], modules: Iterable[object], device: Any, op: str) -> None:
    """Returns only if every hook has succeeded on every module."""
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
