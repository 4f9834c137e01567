import importlib.util
import itertools
import subprocess
import sys
import sysconfig
import textwrap

import pytest

from .support import EXTENSION_SOURCE

_module_numbers = itertools.count()


def pytest_collection_finish():
    """A test that compiles and runs a backward before the first `check` would otherwise leave its forks without one."""
    if "torch" in sys.modules:
        from compilecheck.commands.live_audit import prepare_for_forks

        prepare_for_forks()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("fork"):
        import torch

        if torch.cuda.is_initialized():
            pytest.skip("needs a fork, which has no CUDA context")


@pytest.fixture(autouse=True)
def _without_cache_flushes(monkeypatch):
    """Dynamo flushes the CPU's caches to time new guards, which would be a large part of the suite's time."""
    if guards := sys.modules.get("torch._dynamo.guards"):
        monkeypatch.setattr(guards, "profile_guard_manager", lambda root, variables, _: float(root.check(variables)))


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Import source text as a module in a real file. Ops named `ops::x` get a namespace of their own."""
    monkeypatch.chdir(tmp_path)

    def load(source):
        name = f"case_{next(_module_numbers)}"
        path = tmp_path / f"{name}.py"
        text = textwrap.dedent(source).replace('"ops::', f'"{name}::').replace('"example::', f'"{name}::')
        path.write_text(text.replace("torch.ops.example.", f"torch.ops.{name}."), encoding="utf-8")
        spec = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, name, module)
        spec.loader.exec_module(module)
        return module

    return load


@pytest.fixture(scope="session")
def extension_folder(tmp_path_factory):
    """Holds `native`, a real C extension module."""
    folder = tmp_path_factory.mktemp("extension")
    include = sysconfig.get_paths()["include"]
    command = ["cc", "-shared", "-fPIC", "-I", include, "-xc", "-", "-o", folder / "native.so"]
    subprocess.run(command, input=EXTENSION_SOURCE, text=True, check=True)
    return folder


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write files into the working directory."""
    monkeypatch.chdir(tmp_path)

    def write(name, source):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
        return path

    return write
