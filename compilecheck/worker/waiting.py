"""This script waits for a process under `compilecheck run` to import torch, and only then loads the watcher.

Until then it imports nothing that Python has not loaded already, since the program may have a module of the same name.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class TorchWaiter:
    """Starts the watcher when torch is about to be imported. It is an import finder that finds nothing."""

    def __init__(self, folder: str) -> None:
        self._folder, self._has_started = folder, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch":
            self.start_watching()

    def start_watching(self) -> None:
        if self._has_started:
            return
        self._has_started = True
        try:
            boot = _run(os.path.join(os.path.dirname(__file__), "boot.py"))
            if boot["PRIVATE_NAME"] not in sys.modules:  # a nested `run` may come from another installation
                boot["load"]("worker.watching").start(self._folder)
        except Exception:  # the command notices a process that is not watched, and the program must not
            return


class PackageWaiter:
    """Under `survey`, starts the recorder when the package is about to be imported, and gives it its own place."""

    def __init__(self, package: str, folder: str, torch_waiter: TorchWaiter) -> None:
        self._package, self._folder, self._torch_waiter = package, folder, torch_waiter

    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        if name != self._package:
            return None
        self._package = ""
        self._torch_waiter.start_watching()
        try:
            surveying = __import__("importlib").import_module("_compilecheck_worker.worker.surveying")
        except ImportError:  # this interpreter has no torch
            return None
        hooks = sys.meta_path[sys.meta_path.index(self)] = surveying.start(self._folder)
        return hooks.find_spec(name, path, target)


def _run(script: str) -> "dict[str, Any]":
    """Run a script and return its globals. `runpy` would change `sys.argv` under the program's other threads."""
    names = {"__name__": "boot", "__file__": script}
    with open(script, "rb") as source:
        exec(compile(source.read(), script, "exec"), names)
    return names


def main() -> None:
    if folder := os.environ.get("COMPILECHECK_WATCH"):
        os.close(os.open(os.path.join(folder, f"{os.getpid()}.jsonl"), os.O_WRONLY | os.O_CREAT, 0o666))
        waiter = TorchWaiter(folder)
        if "torch" in sys.modules:
            waiter.start_watching()
        else:
            sys.meta_path.insert(0, waiter)
        if package := os.environ.get("COMPILECHECK_SURVEY"):
            sys.meta_path.insert(0, PackageWaiter(package, folder, waiter))


if __name__ == "__main__":
    main()
