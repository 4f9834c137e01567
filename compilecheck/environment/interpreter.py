"""Finds and queries the Python interpreter that is being checked, which need not be the one that runs this code."""

import json
import os
import shutil
import sys
from dataclasses import dataclass

from ..model.errors import UsageError
from .programs import ask

_SCRIPT = os.path.join(os.path.dirname(__file__), "self_report.py")


@dataclass(frozen=True)
class Interpreter:
    executable: str
    version: str
    free_threaded: bool
    system: str
    prefix: str
    base_prefix: str
    include: str
    path: list[str]
    sites: list[str]
    modules: dict[str, str | None]
    """Maps each module to the folder or file that it would be imported from."""

    def which(self, program: str) -> str | None:
        """Find a program as the worker would: on PATH, or else beside the interpreter."""
        return shutil.which(program) or shutil.which(program, path=os.path.dirname(self.executable))


def find_interpreter(python: str | None) -> str:
    if python is None:
        return sys.executable
    path = os.path.expanduser(python)
    if os.path.isdir(path):  # a virtual environment
        path = os.path.join(path, "Scripts" if sys.platform == "win32" else "bin", "python")
    found = shutil.which(path)
    if found is None:
        raise UsageError(f"--python: `{python}` is not an interpreter that can be run.")
    return os.path.abspath(found)  # symbolic links are kept: they are what selects a virtual environment


def interview(executable: str) -> Interpreter:
    answer = ask([executable, "-B", _SCRIPT])
    for line in reversed(answer.text.splitlines()):  # a .pth file or an exit hook may print too
        if line.startswith('{"') and '"free_threaded"' in line:
            return Interpreter(executable, **json.loads(line))
    raise UsageError(f"`{executable}` is not a working Python 3: it {answer.trouble or 'does not run our script'}.")
