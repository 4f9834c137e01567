import json
import os
import subprocess
import sys

import pytest

from .. import hip
from ..support import ROOT, needs, run
from ..venvs import Venv


def test_an_interpreter_without_compilecheck_gets_plain_torch_and_only_a_diff(write, tmp_path):
    bare = Venv(tmp_path / "bare")
    bare.borrow(except_for=("compilecheck", "_editable_impl_compilecheck", "_compilecheck", "libcst"))
    path = write("m.py", "import ctypes\n\ndef fn(x):\n    ctypes.memset(x.data_ptr(), 0, 4)\n    return x + 1\n")
    before = path.read_bytes()
    done = run("fix", "m.py:fn", "-i", "f32[4]", "--backend", "eager", "--python", bare.python, "--format", "json")
    (result,) = json.loads(done.stdout)["results"]
    assert (done.returncode, result["outcome"], path.read_bytes()) == (1, "findings", before)
    assert (result["fix"]["plain_torch"], result["fix"]["complete"], result["fix"]["written"]) == (True, True, False)
    assert '+@torch.library.custom_op("m::memset", mutates_args=("x",))' in result["fix"]["diff"]


def test_a_target_that_cannot_be_checked_is_not_changed(write):
    write("m.py", "")
    done = run("fix", "absent.py:fn", "--write")
    assert done.returncode == 2
    assert "there is no file" in done.stdout


_PRECOMPILED = """
exe = flyc.compile(launch_add, *(torch.empty(512) for _ in range(3)), 4)


def precompiled(x, y):
    out = torch.zeros_like(x)
    exe(x.sin(), y, out, x.numel() // THREADS)
    return out + 1
"""
_COUNT = """
import ctypes, sys, torch, kernels
launches, target = ctypes.c_long.in_dll(ctypes.CDLL("libamdhip64.so.7"), "launches"), getattr(kernels, sys.argv[1])
for function in (target, torch.compile(target, fullgraph=True, backend="aot_eager"))[: int(sys.argv[2])]:
    before = launches.value
    for _ in range(3):
        function(*kernels.example_inputs())
    print(launches.value - before)
"""


@pytest.mark.libraries
@needs("flydsl")
@pytest.mark.skipif(not hip.LINKER, reason="needs ld.lld-19 or newer")
@pytest.mark.parametrize("target", ["broken", "precompiled"])
def test_flydsl_launches_as_often_as_before(tmp_path, target):
    (tmp_path / "kernels.py").write_text((ROOT / "examples/flydsl_add.py").read_text() + _PRECOMPILED)
    options = {"cwd": tmp_path, "env": {**os.environ, **hip.with_stand_in(tmp_path)}}

    def launches(ways):
        command = [sys.executable, "-c", _COUNT, target, str(ways)]
        return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout.split()

    assert launches(1) == ["3"]
    done = run("fix", f"kernels.py:{target}", "--write", "--backend", "aot_eager", **options)
    assert done.returncode == 0, done.stdout
    assert "every tensor is declared as written" in done.stdout
    assert launches(2) == ["3", "3"]
