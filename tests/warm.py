"""Runs Python programs in forks of one interpreter that has imported torch, which takes longer than most tests.

As a script, this is that interpreter. It reads a request from each line of its input, and answers with an exit status.
"""

import atexit
import functools
import gc
import json
import os
import runpy
import subprocess
import sys
import tempfile
import traceback
import weakref
from pathlib import Path


def python(*arguments):
    """Run a script, `-c` or `-m`. Use `subprocess` if the test is about how torch or Python starts."""
    with tempfile.TemporaryDirectory() as folder:
        streams = [os.path.join(folder, name) for name in ("stdout", "stderr")]
        request = [list(map(str, arguments)), {**os.environ, **_NO_GPU}, os.getcwd(), streams]
        print(json.dumps(request), file=_server().stdin, flush=True)
        status = int(_server().stdout.readline())
        return subprocess.CompletedProcess(arguments, status, *(Path(stream).read_text() for stream in streams))


_NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
"""Importing inductor asks whether there is a GPU, and a fork cannot use one after that."""
_VARIABLES_AT_START = {**os.environ, **_NO_GPU}


@functools.cache
def _server():
    server = subprocess.Popen(
        [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=_VARIABLES_AT_START
    )
    atexit.register(server.communicate)
    return server


def _serve():
    gc.disable()
    del sys.path[0]
    import torch._inductor.compile_fx  # noqa: F401

    gc.freeze()
    gc.enable()
    for finalizer in weakref.finalize._registry:  # each fork would otherwise unregister all of torch's ops
        finalizer.atexit = False
    for line in sys.stdin:
        if not (child := os.fork()):
            _run(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


def _run(arguments, variables, folder, streams):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    for descriptor, path in enumerate([os.devnull, *streams]):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), descriptor)
    sys.dont_write_bytecode, status = True, 0
    sys.path[:0] = [folder, *filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))]
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        elif arguments[0] == "-c":
            sys.argv = ["-c", *arguments[2:]]
            exec(arguments[1], {"__name__": "__main__"})
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as stopped:
        status = int(stopped.code or 0)
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    _serve()
