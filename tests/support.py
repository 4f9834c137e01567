import atexit
import contextlib
import functools
import gc
import importlib.util
import io
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from compilecheck import cli
from compilecheck.commands import trace as trace_command
from compilecheck.model.request import BACKENDS, Limits
from compilecheck.runner.supervisor import Supervisor

ROOT = Path(__file__).resolve().parent.parent
_VARIABLES_AT_START = {
    **os.environ,
    "PYTHONPATH": os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(ROOT)))),
}

EXTENSION_SOURCE = r"""
#include <Python.h>
static PyObject *negate_(PyObject *self, PyObject *tensor) {
    PyObject *address = PyObject_CallMethod(tensor, "data_ptr", NULL);
    PyObject *count = PyObject_CallMethod(tensor, "numel", NULL);
    if (!address || !count) return NULL;
    float *values = PyLong_AsVoidPtr(address);
    for (long i = PyLong_AsLong(count); i--;) values[i] = -values[i];
    Py_DECREF(address);
    Py_DECREF(count);
    return Py_NewRef(tensor);
}
static PyObject *tile(PyObject *self, PyObject *unused) { return PyLong_FromLong(4); }
static PyObject *call(PyObject *self, PyObject *callback) { return PyObject_CallNoArgs(callback); }
static PyMethodDef methods[] = {
    {"negate_", negate_, METH_O}, {"tile", tile, METH_NOARGS}, {"call", call, METH_O}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "native", NULL, -1, methods};
PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&definition); }
"""


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def run(*arguments, **options):
    command = [sys.executable, "-m", "compilecheck", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, **options)


@functools.cache
def shared_supervisor():
    """One worker serves all the tests of a process, since starting torch takes longer than most checks."""
    supervisor = Supervisor(sys.executable, BACKENDS, Limits(), variables=_VARIABLES_AT_START).__enter__()
    atexit.register(supervisor.__exit__, None, None, None)
    return supervisor


def run_here(*arguments):
    """Run the command in this process, with the shared worker. That has its own limits, folder and variables."""
    cli.options.settings.cache_clear()
    with (
        mock.patch.object(sys, "argv", ["compilecheck", *map(str, arguments)]),
        mock.patch.object(trace_command, "Supervisor", return_value=contextlib.nullcontext(shared_supervisor())),
        mock.patch.object(cli, "gc", mock.Mock(gc)),
        mock.patch.object(cli, "signal", mock.Mock(signal)),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
        pytest.raises(SystemExit) as stopped,
    ):
        cli.main()
    return subprocess.CompletedProcess(arguments, stopped.value.code or 0, stdout.getvalue(), stderr.getvalue())


def trace(*arguments, **options):
    """The results of `compilecheck trace`, by target, after checking the exit status against them."""
    needs_own_worker = options or {"--python", "--timeout", "--max-memory"} & set(map(str, arguments))
    done = (run if needs_own_worker else run_here)("trace", *arguments, "--format", "json", **options)
    assert done.stderr == ""
    results = json.loads(done.stdout)["results"]
    assert done.returncode == max({"pass": 0, "findings": 1}.get(r["outcome"], 2) for r in results)
    return {result["target"]: result for result in results}


def marked(module):
    """The (line, rule) pairs that a module's `#! rule` comments announce."""
    lines = Path(module.__file__).read_text(encoding="utf-8").splitlines()
    found = ((number, re.search(r"#! (.*)", line)) for number, line in enumerate(lines, 1))
    return sorted((number, rule) for number, match in found if match for rule in match[1].split())


def reported(report):
    assert report.result.problem is None, report.to_text(verbose=True)
    return sorted((f.location.line if f.location else 0, f.rule) for f in report.findings)
