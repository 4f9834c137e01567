"""Break a real torch 2.7.1, diagnose it, run the suggested command, and compile."""

import importlib.metadata
import re
import shutil
import subprocess

import pytest

from .venvs import Venv, finding, severities

pytestmark = pytest.mark.round_trip
COMPILE = "import torch; torch.compile(lambda x: x.sin() + 1)(torch.ones(3))"


def torch_without_triton(folder, installer):
    assert importlib.metadata.version("torch") == "2.7.1"
    venv = Venv(folder, with_pip=installer == "pip")
    shutil.copytree(importlib.metadata.distribution("torch")._path, venv.site / "torch-2.7.1.dist-info")
    (venv.site / "torch-2.7.1.dist-info/INSTALLER").write_text(installer)
    venv.borrow(
        except_for=[
            "triton",
            "compilecheck",
            *(entry.name.partition("-")[0] for entry in venv.site.iterdir() if "torch" not in entry.name),
        ]
    )
    return venv


def install_triton(venv, version):
    subprocess.run(
        ["uv", "pip", "install", "-q", "--no-deps", "--python", venv.python, f"triton=={version}"], check=True
    )


def compiling(venv):
    return subprocess.run([venv.python, "-c", COMPILE], capture_output=True, text=True)


def diagnosed(venv, *expected):
    results = [venv.check("env", "--quick"), venv.check("env"), venv.check("trace", "m.py:fn")]
    assert [severities(result) for result in results] == [dict.fromkeys(expected, "error")] * 3
    (command,) = {finding(result, rule)["command"] for result in results for rule in expected}
    assert "triton_key" in compiling(venv).stderr
    return command


def fix(venv, command):
    subprocess.run(command, shell=True, check=True)
    done = compiling(venv)
    assert done.returncode == 0, done.stderr
    assert severities(venv.check("env")) == {}


@pytest.fixture(autouse=True)
def target(write, tmp_path, monkeypatch):
    write("m.py", "def fn(x):\n    return x.sin() + 1\n")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))


def test_a_newer_triton(tmp_path):
    venv = torch_without_triton(tmp_path / "newer(1)", "uv")
    install_triton(venv, "3.5.0")
    command = diagnosed(venv, "triton-skew")

    metadata = venv.site / "torch-2.7.1.dist-info/METADATA"
    metadata.write_text(re.sub(r"Requires-Dist: triton.*\n", "", metadata.read_text()))
    unpinned = finding(venv.check("env", "--quick"), "triton-skew")
    assert (unpinned["severity"], unpinned["command"]) == ("error", command)
    assert "codecache.py" in unpinned["evidence"][1]
    fix(venv, command)


def test_two_tritons(tmp_path):
    venv = torch_without_triton(tmp_path / "two", "pip")
    install_triton(venv, "3.2.0")
    renamed = (venv.site / "triton-3.2.0.dist-info").rename(venv.site / "pytorch_triton-3.2.0.dist-info")
    for name, old, new in (
        ("METADATA", "Name: triton", "Name: pytorch-triton"),
        ("RECORD", "triton-3", "pytorch_triton-3"),
    ):
        text = (renamed / name).read_text().replace(old, new)
        (renamed / name).unlink()  # it is a hard link into uv's cache
        (renamed / name).write_text(text)
    install_triton(venv, "3.5.0")
    fix(venv, diagnosed(venv, "triton-skew", "triton-duplicate"))
