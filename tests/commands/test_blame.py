"""`trace`, when the environment is what fails."""

import pytest

from ..venvs import checked, finding, severities


@pytest.fixture(autouse=True)
def target(write):
    write("m.py", "def fn(x):\n    return x.cos() * 3\n")


def test_a_missing_compiler_is_not_the_kernels_fault():
    result = checked("trace", "m.py:fn", CXX="no-such-compiler")
    assert severities(result) == {"compiler-missing": "error"}
    assert [backend["status"] for backend in result["backends"].values()] == ["pass", "pass", "fail"]
    found = finding(result, "compiler-missing")
    assert "not at fault" in found["notes"][0]
    assert found["evidence"][1].startswith("a one-line function")
    assert (found["backend"], found["location"]) == ("inductor", None)


@pytest.mark.slow
def test_a_fault_that_did_not_cause_the_failure_is_not_blamed(write):
    write(
        "own.py",
        """
        import torch
        print("ModuleNotFoundError: No module named 'triton'")
        def refuse(graph):
            raise ValueError("my own pass")
        torch._inductor.config.post_grad_custom_post_pass = refuse
        def fn(x):
            return x + 1
        """,
    )
    assert severities(checked("trace", "own.py:fn", CXX="no-such-compiler")) == {"backend-failure": "error"}


def test_a_compiler_that_cannot_even_be_imported(write, tmp_path):
    write("path/triton.py", "")
    result = checked("trace", "m.py:fn", PYTHONPATH=tmp_path / "path")
    assert (result["outcome"], severities(result)) == ("findings", {"triton-shadowed": "error"})


def test_a_cache_that_cannot_be_made(tmp_path):
    result = checked("trace", "m.py:fn", TORCHINDUCTOR_CACHE_DIR=tmp_path / "m.py/cache")
    assert severities(result) == {"cache-unusable": "error"}


def test_a_target_that_does_not_import_gets_the_cause_too(write):
    write("ext.py", "raise ImportError('/x/_C.so: undefined symbol: _ZN3c104cuda9SetDeviceEi')")
    result = checked("trace", "ext.py:fn")
    assert (result["outcome"], severities(result)) == ("target-error", {"extension-abi": "error"})
