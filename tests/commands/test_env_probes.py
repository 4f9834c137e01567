"""`env`, with real torch."""

import subprocess
import sysconfig

import pytest
import torch

from ..venvs import Venv, checked, finding, severities

OLD_EXTENSION = r"""
#include <Python.h>
extern void _ZN3c105ErrorC2ENS_14SourceLocationESs(void);
void (*constructor)(void) = _ZN3c105ErrorC2ENS_14SourceLocationESs;
PyMODINIT_FUNC PyInit__C(void) { return NULL; }
"""


@pytest.fixture(autouse=True)
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))


def test_a_healthy_environment_is_quiet_and_untouched(tmp_path):
    result = checked("env", TORCHDYNAMO_DISABLE=1, CUDA_VISIBLE_DEVICES="")
    assert (result["outcome"], severities(result)) == ("pass", {})
    assert result["probes"]["inductor on cpu"]["status"] == "pass"
    assert [gap["what"] for gap in result["not_checked"]] == ["GPUs"]
    assert "TORCHDYNAMO_DISABLE=1 is set" in result["notes"][0]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.gpu
def test_a_healthy_gpu():
    result = checked("env")
    assert "error" not in severities(result).values()
    assert [result["probes"][name]["status"] for name in ("inductor on cuda:0", "Triton on cuda:0")] == ["pass"] * 2
    assert torch.cuda.get_device_name() in result["facts"]["GPU"]


@pytest.mark.gpu
def test_a_gpu_without_a_c_compiler():
    result = checked("env", CC="no-such-compiler")
    assert severities(result) == {"compiler-missing": "error"}
    assert result["probes"]["Triton on cuda:0"]["status"] == "fail"


def test_a_probe_confirms_what_the_files_show_and_extensions_are_imported(tmp_path):
    venv = Venv(tmp_path / "venv")
    venv.borrow(except_for=["numba"])
    command = ["cc", "-shared", "-fPIC", "-I", sysconfig.get_paths()["include"], "-xc", "-", "-o", "old.so"]
    subprocess.run(command, input=OLD_EXTENSION, text=True, check=True)
    binary = (tmp_path / "old.so").read_bytes()
    venv.install("eager-ops", "1.0", {"eager/__init__.py": "from . import _C", "eager/_C.so": binary})
    venv.install("lazy-ops", "2.0", {"lazy/__init__.py": "", "lazy/_C.so": binary}, requires=["torch==2.3.0"])
    builds = {f"picky/lib_torch2{minor}.so": binary for minor in (4, 5)}
    venv.install("picky-ops", "1.0", {"picky/__init__.py": "", **builds})
    venv.install("numba", "0.1", {"numba/__init__.py": "import os; os.abort()"})

    result = venv.check("env", CXX="no-such-compiler", TORCHDYNAMO_SUPPRESS_ERRORS=1, CUDA_VISIBLE_DEVICES="")
    by_files, by_probe = finding(result, "compiler-missing")["evidence"]
    assert "no-such-compiler" in by_files
    assert by_probe.startswith("inductor on cpu fails")
    eager, lazy = (one for one in result["findings"] if one["rule"] == "extension-abi")
    assert (eager["severity"], lazy["severity"]) == ("error", "warning")
    assert eager["command"].endswith("eager-ops==1.0")
    assert "lazy-ops 2.0 requires torch==2.3.0" in lazy["evidence"]
    assert "SIGABRT" in result["probes"]["import numba"]["reason"]


def test_a_failure_that_no_rule_knows_is_still_no_pass(write):
    compiler = write(
        "g++", '#!/bin/sh\ncase "$*" in *.cpp*|*.h*) echo "licence expired"; exit 1;; esac\nexec g++ "$@"\n'
    )
    compiler.chmod(0o755)
    result = checked("env", CXX=compiler, CUDA_VISIBLE_DEVICES="")
    assert severities(result) == {"backend-failure": "error"}
    assert "licence expired" in finding(result, "backend-failure")["evidence"][0]


def test_a_probe_that_runs_out_of_time():
    result = checked("env", "--timeout", "0.3")
    stopped = [probe["status"] for probe in result["probes"].values() if probe["reason"] == "stopped after 0.3 s"]
    assert (result["outcome"], set(stopped)) == ("timeout", {"skipped"})


def test_a_torch_that_does_not_start(tmp_path):
    venv = Venv(tmp_path / "venv")
    venv.add_torch("2.13.0+cpu", files={"torch/__init__.py": "raise OSError('libgomp.so.1: no such file')"})
    result = venv.check("env")
    assert (result["outcome"], result["problem"]["message"]) == (
        "target-error",
        "torch does not start: OSError: libgomp.so.1: no such file",
    )
