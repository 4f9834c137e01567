"""Watches Triton's launches, and decides how its autotuner and inductor treat them."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any
from unittest import mock

_LAUNCHERS = (("triton.runtime.jit", "JITFunction"), ("triton.runtime.interpreter", "InterpretedFunction"))


@dataclass(frozen=True)
class Launch:
    function: FunctionType
    arguments: dict[str, Any]
    grid: tuple[int, ...]

    @property
    def floats(self) -> list[str]:
        """Return the parameters that get a Python float, and whose type their annotation does not fix."""
        fixed = self.function.__annotations__
        return [name for name, value in self.arguments.items() if type(value) is float and name not in fixed]


@contextlib.contextmanager
def launches_seen(notify: Callable[[Launch], None]) -> Iterator[None]:
    """Report each launch before it runs, on a GPU or in the interpreter."""

    def report(kernel: Any, grid: Any, args: Any, kwargs: Any) -> None:
        parameters = inspect.signature(kernel.fn).parameters
        given = {**dict(zip(parameters, args, strict=False)), **kwargs}
        arguments = {name: given.get(name, parameter.default) for name, parameter in parameters.items()}
        notify(Launch(kernel.fn, arguments, tuple(grid(arguments) if callable(grid) else grid)))

    def run(original: Any, kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if not warmup:
            report(kernel, grid, args, kwargs)
        return original(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    def with_grid(original: Any, kernel: Any, grid: Any) -> Callable[..., Any]:
        def launch(*args: Any, **kwargs: Any) -> Any:
            report(kernel, grid, args, kwargs)
            return original(kernel, grid)(*args, **kwargs)

        return launch

    def patched(launcher: Any) -> Any:
        name = "run" if hasattr(launcher, "run") else "__getitem__"  # Triton 3.3's interpreter has no `run`
        hook: Callable[..., Any] = run if name == "run" else with_grid
        original = getattr(launcher, name)
        return mock.patch.object(launcher, name, lambda *args, **kwargs: hook(original, *args, **kwargs))

    with contextlib.ExitStack() as stack:
        for launcher in (getattr(sys.modules[module], name) for module, name in _LAUNCHERS if module in sys.modules):
            stack.enter_context(patched(launcher))
        yield


@contextlib.contextmanager
def without_autotuning() -> Iterator[None]:
    """Have each autotuned kernel use one of its configurations, with no benchmark and no change to its caches."""
    if not (module := sys.modules.get("triton.runtime.autotuner")):
        yield
        return
    run = module.Autotuner.run

    def run_once(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        valid, best = tuner.prune_configs(kwargs), getattr(tuner, "best_config", None)
        with mock.patch.object(tuner, "configs", [best if any(best is config for config in valid) else valid[0]]):
            return run(tuner, *args, **kwargs)

    with mock.patch.object(module.Autotuner, "run", run_once):
        yield


@contextlib.contextmanager
def floats_as_fp32(kernel: Any) -> Iterator[None]:
    """Have inductor declare this kernel's Python floats as Triton does. Newer releases make them fp64."""
    from torch._inductor.codegen import wrapper

    signature_to_meta, fixed = wrapper.signature_to_meta, kernel.fn.__annotations__

    def as_triton_does(*args: Any, **kwargs: Any) -> dict[str, str]:
        types = signature_to_meta(*args, **kwargs)
        return {name: "fp32" if kind == "fp64" and name not in fixed else kind for name, kind in types.items()}

    with mock.patch.object(wrapper, "signature_to_meta", as_triton_does):
        yield


def with_fp32_floats_for(chosen: Callable[[FunctionType], bool]) -> Any:
    """Return a patch, to start or to enter, that applies `floats_as_fp32` to the chosen kernels."""
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    define = PythonWrapperCodegen.define_user_defined_triton_kernel

    @functools.wraps(define)
    def patched(codegen: object, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        with floats_as_fp32(kernel) if chosen(kernel.fn) else contextlib.nullcontext():
            return define(codegen, kernel, *args, **kwargs)

    return mock.patch.object(PythonWrapperCodegen, "define_user_defined_triton_kernel", patched)
