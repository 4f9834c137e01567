"""The package as a user gets it, used from outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from .support import ROOT

pytestmark = pytest.mark.packaging


def call(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True, **options).stdout


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    shutil.copytree(ROOT / "compilecheck", folder / "compilecheck", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def as_wheel(checkout):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", checkout / "dist", checkout)
    return next((checkout / "dist").glob("*.whl"))


def as_git_url(checkout):
    git = ("git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in (("init",), ("add", "."), ("commit", "-m", "Everything")):
        call(*git, *step)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("distribute", [as_wheel, as_git_url])
def test_an_installed_copy_traces_adapts_and_surveys(tmp_path, checkout, distribute):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    call(
        sys.executable,
        "-m",
        "pip",
        "--python",
        home / "bin/python",
        "install",
        "--no-deps",
        distribute(checkout),
    )
    site = next(home.glob("lib/*/site-packages"))
    # Lends torch and the other dependencies. Their folder's own .pth files, one of which is us, are not read.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(checkout)
    shutil.copy(ROOT / "examples/softplus.py", tmp_path)

    options = {
        "cwd": tmp_path,
        "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
    }
    assert call(home / "bin/python", "-c", "import compilecheck; print(compilecheck.__file__)", **options).startswith(
        str(site)
    )
    assert (site / "compilecheck/py.typed").exists()
    script = ("--", home / "bin/python", "-c", "import softplus; softplus.fn(*softplus.example_inputs())")
    command = ("trace", "softplus.py:fn") if distribute is as_git_url else ("survey", "softplus")
    arguments = (*command, "--adapt", "softplus", "--backend", "aot_eager", *script * (distribute is as_wheel))
    assert ("1 passed" if distribute is as_git_url else "1 compiling") in call(
        home / "bin/compilecheck", *arguments, **options
    )
