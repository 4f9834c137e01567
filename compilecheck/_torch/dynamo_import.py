"""Waits for the program to import Dynamo itself. Importing it earlier would come before the program's settings."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_DYNAMO = "torch._dynamo"


def when_dynamo_loads(action: Callable[[], None]) -> Callable[[], None]:
    """Run `action` once Dynamo is imported, which may be now. Returns a function that stops the wait."""
    waiter = _Waiter(action)
    if _DYNAMO in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, waiter)
    return waiter.stop


class _Waiter:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._is_finding = action, False

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _DYNAMO or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self.stop()
                self._action()

            loader.exec_module = execute_and_act
        return spec
