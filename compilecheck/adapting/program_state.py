"""Keeps the trial calls of adapted code from changing the program, and refuses code that changes it at each call."""

import contextlib
import functools
import inspect
import random
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch

from .._torch.wrapping.trace import Place
from ..model.errors import CannotAdapt
from ..values.scopes import names_in, object_scopes
from ..values.snapshots import Snapshot
from ..values.walk import MOST_PARTS, Node, walk
from .callee import Callee

Global = tuple[dict[str, Any], str]


class ProgramState:
    """Holds the objects among a call's arguments, and the globals that its code names."""

    def __init__(self, callee: Callee) -> None:
        self._callee, self._on_exit = callee, contextlib.ExitStack()
        self._cold = self._warm = Snapshot(self._objects())
        self._parameters = [node.value for node in self._objects() if isinstance(node.value, torch.nn.Parameter)]
        self._globals: list[tuple[dict[str, Any], str, object, Snapshot]] = []

    def __enter__(self) -> "ProgramState":
        for node in self._objects():
            if restore := _restorer_of_generator(node.value):
                self._on_exit.callback(restore)
        for parameter in self._parameters:  # a backward may call `backward` itself
            self._on_exit.callback(setattr, parameter, "grad", parameter.grad)
        self._clear_gradients()
        return self

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:
            self._cold.restore()
        self._on_exit.close()

    def keep_what_is_set_up(self) -> None:
        """Let what the first call has set up lazily stay. Whatever later trials do to a global is undone."""
        self._warm = Snapshot(self._objects(), self._cold)
        for scope, name in globals_named(self._callee):
            content = Snapshot(walk([(name, scope[name])], most_parts=MOST_PARTS))
            self._globals.append((scope, name, scope[name], content))
            self._on_exit.callback(scope.__setitem__, name, scope[name])
            self._on_exit.callback(content.restore)

    def globals_written(self) -> set[Place]:
        """Return the globals that the trials since the first one have assigned or changed."""
        written: set[Place] = set()
        for scope, name, value, content in self._globals:
            if scope.get(name) is not value or content.changes() or content.written():
                written |= {(id(value), None), (id(scope), name), (id(sys.modules.get(scope["__name__"])), name)}
        return written

    def require_unchanged(self) -> None:
        self._clear_gradients()
        changes = (change.saved.scope.label(change.saved.owner, change.key) for change in self._warm.changes())
        if changed := [*changes, *self._warm.written()]:
            raise CannotAdapt(self._callee.name, f"its calls change `{changed[0]}`, which compiled code would not see")

    def _objects(self) -> Iterator[Node]:
        return walk([(type(value).__name__, value) for value in self._callee.objects], object_scopes, MOST_PARTS)


def _restorer_of_generator(value: Any) -> Callable[[], object] | None:
    numpy = sys.modules.get("numpy.random")
    if numpy and isinstance(value, numpy.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, torch.Generator) or (numpy and isinstance(value, numpy.RandomState)):
        return functools.partial(value.set_state, value.get_state())
    return functools.partial(value.setstate, value.getstate()) if type(value) is random.Random else None


def functions_of(callee: Callee) -> tuple[Any, ...]:
    return (callee.function.forward, callee.function.backward) if callee.is_autograd_function else (callee.function,)


def globals_named(callee: Callee) -> list[Global]:
    """Return the globals with data that the code names, itself or through other functions of its package."""
    package = str(getattr(callee.function, "__module__", "")).partition(".")[0]
    functions = [inspect.unwrap(function) for function in functions_of(callee)]
    found: dict[tuple[int, str], Global] = {}
    for function in functions:  # it grows as it goes
        names = set(names_in(function.__code__)) if isinstance(function, FunctionType) else set()
        scopes = [getattr(function, "__globals__", {})]
        modules = (value for name in names if isinstance(value := scopes[0].get(name), ModuleType))
        scopes += [vars(module) for module in modules if module.__name__.partition(".")[0] == package]
        for scope, name in [(home, known) for home in scopes for known in sorted(names & home.keys())]:
            value = inspect.unwrap(scope[name]) if isinstance(scope[name], FunctionType) else scope[name]
            if not isinstance(value, FunctionType | ModuleType):
                found[id(scope), name] = scope, name
            elif str(getattr(value, "__module__", "")).partition(".")[0] == package and value not in functions:
                functions.append(value)
    return list(found.values())
