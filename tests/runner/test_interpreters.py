"""`--python`."""

import importlib.metadata
import json
import sys
import venv
from pathlib import Path

import pytest

from ..support import run, trace

OURS = ("compilecheck", "_editable_impl_compilecheck", "_compilecheck", "psutil", "rich", "typer")


@pytest.fixture
def bare(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    return tmp_path / "bare"


def test_an_interpreter_that_has_only_torch(write, bare):
    site = next(bare.glob("lib/*/site-packages"))
    for entry in Path(importlib.metadata.distribution("torch").locate_file("")).iterdir():
        if not entry.name.startswith(OURS) and entry.suffix != ".pth":
            (site / entry.name).symlink_to(entry)
    write(
        "m.py",
        """
        import importlib.util
        assert not any(map(importlib.util.find_spec, ["compilecheck", "rich", "typer", "psutil", "boot"]))
        def fn(x):
            print(x)
            return x + 1
        """,
    )
    report = json.loads(run("trace", "m.py:fn", "--python", bare, "--format", "json").stdout)
    assert report["environment"]["executable"] == str(bare / "bin/python") != sys.executable
    assert [finding["rule"] for finding in report["results"][0]["findings"]] == ["side-effect"]


def test_an_interpreter_without_torch(write, bare):
    write("m.py", "")
    (result,) = trace("m.py:fn", "--python", bare / "bin/python").values()
    assert result["outcome"] == "target-error"
    assert "No module named 'torch'" in result["problem"]["output"]


def test_a_torch_that_is_too_old(write, bare):
    write("m.py", "")
    (next(bare.glob("lib/*/site-packages")) / "torch.py").write_text("__version__ = '2.6.0+cu124'")
    (result,) = trace("m.py:fn", "--python", bare).values()
    assert "torch 2.6.0+cu124 is too old" in result["problem"]["output"]
