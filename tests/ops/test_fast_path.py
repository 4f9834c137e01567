"""Building the native fast path, and doing without it."""

import json

import pytest

from ..support import run
from .support import python

PROGRAM = """
import sys, torch
{sabotage}
import compilecheck

@compilecheck.custom_op("fast::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    print("direct" if sys._getframe(1).f_code.co_name == "__call__" else "dispatched")
    return x * 2

print(double(torch.ones(())).item())
"""


def call(sabotage="", **variables):
    done = python("-c", PROGRAM.format(sabotage=sabotage), cold=True, **variables)
    return done.stdout.split(), done.stderr


@pytest.mark.slow
def test_it_is_built_once_and_again_if_damaged(tmp_path):
    cache = {"COMPILECHECK_CACHE_DIR": str(tmp_path / "a cache's folder")}
    assert call(**cache) == (["direct", "2.0"], "")
    assert call(CXX="no-such-compiler", **cache) == (["direct", "2.0"], "")
    (library,) = (tmp_path / "a cache's folder").iterdir()
    library.write_bytes(b"")
    assert call(**cache) == (["direct", "2.0"], "")


@pytest.mark.slow
def test_without_a_cache_folder(tmp_path):
    (tmp_path / "file").touch()
    assert call(COMPILECHECK_CACHE_DIR=str(tmp_path / "file/cache")) == (["direct", "2.0"], "")


@pytest.mark.parametrize(
    ("sabotage", "compiler", "reason"),
    [
        ("", "no-such-compiler", "it needs a C++ compiler, and no-such-compiler was not found"),
        ("", "g++ -nostdinc", "g++ could not build it"),
        (
            "del torch._C._dynamo.eval_frame.set_code_exec_strategy",
            "g++",
            "has no torch._C._dynamo.eval_frame.set_code",
        ),
    ],
)
def test_ops_work_without_it(tmp_path, sabotage, compiler, reason):
    if sabotage:  # torch's own route needs it to import Dynamo
        sabotage = f"import torch._dynamo; {sabotage}"
    output, warning = call(sabotage, CXX=compiler, COMPILECHECK_CACHE_DIR=str(tmp_path))
    assert output == ["dispatched", "2.0"]
    assert reason in warning
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_switching_it_off_is_silent_and_env_says_so(monkeypatch):
    monkeypatch.setenv("COMPILECHECK_FAST_PATH", "0")
    assert call() == (["dispatched", "2.0"], "")
    (result,) = json.loads(run("env", "--format", "json").stdout)["results"]
    assert result["outcome"] == "pass"
    assert result["probes"]["custom_op's fast path"]["status"] == "skipped"
    assert any("COMPILECHECK_FAST_PATH=0 is set" in note for note in result["notes"])
