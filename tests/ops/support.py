import itertools
import os
import subprocess
import sys

import torch

import compilecheck

from .. import warm

MAKERS = {"torch": torch.library.custom_op, "ours": compilecheck.custom_op}
_numbers = itertools.count()


def fresh_name():
    """In a namespace of its own, which no graph in torch's caches has used."""
    return f"test_{os.getpid()}_{os.urandom(3).hex()}_{next(_numbers)}::op"


def came_directly():
    """Whether the calling kernel was reached without the dispatcher."""
    frame = sys._getframe(1)
    callers = []
    while frame := frame.f_back:
        callers.append(frame.f_code.co_name)
    return "backend_impl" not in callers


def compiled(function, backend="inductor", **options):
    return torch.compile(compilecheck.with_own_code(function), backend=backend, fullgraph=True, **options)


def python(*arguments, cold=False, **variables):
    """Run a program. It gets a new interpreter if it is `cold`, or has variables that torch may read as it loads."""
    if variables or cold:
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **variables})
    else:
        done = warm.python(*arguments)
    assert done.returncode == 0, done.stderr
    return done
