import os

import pytest

from compilecheck.commands.env import judge_files
from compilecheck.model.codec import encode
from compilecheck.settings.policy import Policy

from ..venvs import Venv


@pytest.fixture
def venv(tmp_path, monkeypatch):
    """In a folder whose name needs quoting, on a machine with empty caches and no GPU."""
    monkeypatch.chdir(tmp_path)
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    for name in ("CXX", "CC", "CUDA_HOME", "CUDA_PATH", "ROCM_PATH", "PYTHONPATH", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return Venv(tmp_path / "it's my $env")


@pytest.fixture
def quick(venv):
    return lambda: encode(judge_files(str(venv.python), Policy()).results[0])


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Write a stand-in that prints a text: first on PATH, or at the given place."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")

    def program(name, text, status=0):
        path = tmp_path / "bin" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\ncat <<'END'\n{text}\nEND\nexit {status}\n")
        path.chmod(0o755)
        return path

    return program
