"""This script starts a worker, in an interpreter that may not have compilecheck installed.

It keeps to syntax that any Python 3 can read, so that an old one can say that it is too old.
"""

import sys
from types import ModuleType

PRIVATE_NAME = "_compilecheck_worker"
"""The name is not `compilecheck`, which the target may import from its own environment, in another version."""


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("Python 3.10 or newer is needed, and this is " + sys.version.split()[0])
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # this script's folder
    load("worker.server").serve(sys.argv[1:])


def load(module: str) -> "ModuleType":
    import importlib
    import importlib.util
    import os

    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    spec = importlib.util.spec_from_file_location(
        PRIVATE_NAME, os.path.join(package, "__init__.py"), submodule_search_locations=[package]
    )
    assert spec
    assert spec.loader
    sys.modules[PRIVATE_NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[PRIVATE_NAME])
    return importlib.import_module(PRIVATE_NAME + "." + module)


if __name__ == "__main__":
    main()
