"""Defines `compilecheck.fix`, which runs the `fix` command on a target in a file."""

import inspect
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import torch

from ..fixing.run import fix as fix_job
from ..model.errors import UsageError
from ..model.request import BACKENDS, CompileOptions, Job, Limits
from ..settings.policy import Policy
from .arguments import Arguments, several
from .report import CheckReport

_IS_FIXING = "COMPILECHECK_FIXING"


def fix(
    target: str | Callable[..., Any],
    args: Arguments | None = None,
    *,
    write: bool = False,
    plain_torch: bool = False,
    backends: Iterable[str] = BACKENDS,
    dynamic: bool | None = None,
    ignore: Iterable[str] = (),
) -> CheckReport:
    """Find and prove a change that makes the target compile, and apply it to the files if `write` is true.

    The target is a name such as `"kernels.py:fn"`, or a function at the top level of a file. Other processes import
    that file, and call it on `args` or else on its `example_inputs()`. The diff is in `report.result.fix`.
    """
    if _IS_FIXING in os.environ:
        raise UsageError('`fix` imports the file that calls it. Put that call under `if __name__ == "__main__":`.')
    options, policy = (
        CompileOptions.validated(several(backends), dynamic, None),
        Policy.validated("error", several(ignore)),
    )
    with tempfile.TemporaryDirectory(prefix="compilecheck-") as folder, mock.patch.dict(os.environ, {_IS_FIXING: "1"}):
        inputs = None if args is None else _saved(args, folder)
        job = Job(_name_of(target), os.getcwd(), options, inputs=inputs, no_grad=not torch.is_grad_enabled())
        report = fix_job(job, sys.executable, Limits(), policy, lambda doing: None, write=write, plain=plain_torch)
    return CheckReport(report.command, report.environment, report.results)


def _saved(args: Arguments, folder: str) -> str:
    path = os.path.join(folder, "arguments.pt")
    try:
        torch.save(args, path)
    except Exception as error:  # pickling may raise anything
        raise UsageError(f"the arguments cannot be saved: {error}. Give the file an `example_inputs()`.") from None
    return path


def _name_of(target: str | Callable[..., Any]) -> str:
    if isinstance(target, str):
        return target
    module = sys.modules.get(getattr(target, "__module__", ""))
    file = getattr(module, "__file__", None)
    if not (inspect.isfunction(target) and file and getattr(module, target.__name__, None) is target):
        raise UsageError('`fix` edits files. Give a function at the top of one, or a name such as "model.py:net".')
    return f"{os.path.relpath(file)}:{target.__name__}"
