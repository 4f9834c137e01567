"""Passes each call of a package's functions, ops and `autograd.Function`s to the recorder."""

import functools
import importlib.abc
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

import torch

from ..._torch import custom_ops, kernel_calls
from ...model.recorded import OPS, belongs_to
from . import definitions
from .recorder import Callee, Recorder


class Hooks(importlib.abc.MetaPathFinder):
    """Wraps the functions of each module of the package as soon as it has run, so that importers get the wrappers."""

    def __init__(self, package: str, recorder: Recorder) -> None:
        self._package, self._recorder = package, recorder
        self._wrappers: dict[FunctionType, FunctionType] = {}
        self._functions: dict[tuple[str, str], Callee] = {}
        self._ops: dict[int, tuple[Any, Callee | None]] = {}
        kernel_calls.intercept(self._on_function, self._on_op, self._is_wanted_op)

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not belongs_to(self._package, name):
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader and not isinstance(spec.loader, type):
            loader: Any = spec.loader
            loader.exec_module = functools.partial(self._execute, loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        if belongs_to(self._package, module.__name__):  # a loader may serve other modules too
            with self._recorder.own_errors_reported():
                self._wrap_functions(module)

    def _wrap_functions(self, module: ModuleType) -> None:
        for holder, name, function in list(definitions.functions_in(self._package, module)):
            if function not in self._wrappers:
                if holder is module and not definitions.may_reach_kernel(self._package, function):
                    continue
                target = definitions.target_of(holder, name, function)
                callee = Callee(target, (target.partition(":")[0],))
                if "<locals>" in target:
                    callee.not_saved = "its class is made inside a function"
                wrapper = _wrapper(function, callee, self._recorder.call)
                self._wrappers[function] = self._wrappers[wrapper] = wrapper
            is_static = type(vars(holder)[name]) is staticmethod
            setattr(holder, name, staticmethod(self._wrappers[function]) if is_static else self._wrappers[function])

    def _on_function(self, kind: Any, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not (callee := self._functions.get(name := (kind.__module__, kind.__qualname__))):
            if not belongs_to(self._package, kind.__module__):
                return self._recorder.call_foreign(apply, args, kwargs)
            kernel = definitions.function_kernel(kind)
            callee = self._functions[name] = Callee(kernel.target, (kind.__module__,), kernel)
            if "<locals>" in kind.__qualname__:
                callee.not_saved = "the class is made inside a function"
        callee.as_called = kind.apply
        return self._recorder.call(callee, apply, args, kwargs)

    def _is_wanted_op(self, op: Any) -> bool:
        if id(op) not in self._ops:
            self._ops[id(op)] = op, self._callee_for(op)
        return self._ops[id(op)][1] is not None

    def _callee_for(self, op: Any) -> Callee | None:
        name = kernel_calls.packet_name(op)
        is_own = definitions.owns_op(self._package, name)
        if not (self._recorder.is_called_by_package() if is_own is None else is_own):
            return None
        kernel = definitions.op_kernel(self._package, name)
        module, _, attribute = kernel.target.partition(":")
        if custom_ops.name_of(vars(sys.modules[module]).get(attribute)) == name:
            callee = Callee(kernel.target, (module,), kernel, op)
        else:
            modules = tuple(loaded for loaded in list(sys.modules) if belongs_to(self._package, loaded))
            callee = Callee(f"{OPS}{op}", modules, kernel, op)
        if custom_ops.constant_arguments(name):
            callee.not_saved = "its constants exist only in the process that made them"
        return callee

    def _on_op(self, op: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        callee = self._ops[id(op)][1]
        assert callee
        return self._recorder.call(callee, call, args, kwargs)


def _wrapper(function: FunctionType, callee: Callee, call: Callable[..., Any]) -> FunctionType:
    is_compiling = torch.compiler.is_compiling

    def recorded(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if is_compiling() else call(callee, function, args, kwargs)

    # Dynamo keeps graphs on a code object, and Triton and TorchScript look up a function's names in its globals.
    body = definitions.body_of(function) or function
    wrapper = FunctionType(recorded.__code__.replace(), body.__globals__, closure=recorded.__closure__)
    wrapper.__defaults__, wrapper.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    functools.update_wrapper(wrapper, function)
    return wrapper
