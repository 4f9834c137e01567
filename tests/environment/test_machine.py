"""`env --quick` on tools, GPUs and caches. NVIDIA's and AMD's programs are stand-ins."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from compilecheck.environment.interpreter import interview
from compilecheck.environment.programs import find_library

from ..venvs import finding, severities


@pytest.fixture
def gpu(venv, program, monkeypatch):
    venv.add_torch("2.9.1+cu128", cuda="12.8")
    venv.add_triton("3.5.1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", "/driver")
    program("nvcc", "Cuda compilation tools, release 12.4, V12.4.131")
    program(venv.site / "triton/backends/nvidia/bin/ptxas", "Allowed values: 'sm_61','sm_80','sm_90','sm_90a'.")
    return lambda *rows: program("nvidia-smi", "\n".join(rows))


def test_a_healthy_gpu_machine(gpu, quick):
    gpu("NVIDIA H100, 9.0", "NVIDIA H100, 9.0")
    assert (severities(quick()), quick()["facts"]["GPU"]) == ({}, "NVIDIA H100 (sm_90)")


def test_a_gpu_newer_than_ptxas(gpu, quick, program, monkeypatch):
    gpu("NVIDIA GB10, 12.1")
    newer = program("ptxas", "'sm_90','sm_121','sm_121a'")
    assert severities(quick()) == {"cuda-toolchain": "error"}
    assert finding(quick(), "cuda-toolchain")["command"] == f"export TRITON_PTXAS_PATH={newer}"
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(newer))
    assert severities(quick()) == {}


def test_an_old_gpu_counts_only_if_it_is_visible(gpu, quick, monkeypatch):
    gpu("NVIDIA GeForce GTX 1070, 6.1", "NVIDIA A100, 8.0")
    for visible, expected in (("0", {"gpu-unsupported": "error"}), ("0,1", {"gpu-unsupported": "warning"}), ("1", {})):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert severities(quick()) == expected


def test_nvcc_of_another_major_release(gpu, quick, program):
    gpu("NVIDIA H100, 9.0")
    program("nvcc", "Cuda compilation tools, release 11.8, V11.8.89")
    assert severities(quick()) == {"cuda-toolchain": "warning"}


def test_each_compiler_matters_on_its_own_device(gpu, quick, monkeypatch):
    gpu("NVIDIA H100, 9.0")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert severities(quick()) == {"compiler-missing": "warning"}
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("CC", "no-such-compiler")
    assert severities(quick()) == {"compiler-missing": "error"}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert severities(quick()) == {}


def test_a_compiler_that_does_not_run(venv, quick, program, monkeypatch):
    venv.add_torch("2.13.0+cpu")
    monkeypatch.setenv("CXX", str(program("broken++", "cannot load libisl.so", status=127)))
    found = finding(quick(), "compiler-missing")
    assert found["severity"] == "error"
    assert found["evidence"][0].endswith("exits with status 127: cannot load libisl.so")
    assert found["command"].startswith("export CXX=/")
    monkeypatch.setenv("CXX", "env g++")
    assert severities(quick()) == {}


def test_no_python_headers(venv, quick, monkeypatch):
    venv.add_torch("2.13.0+cpu")
    moved = f"import sysconfig; sysconfig._INSTALL_SCHEMES['posix_prefix']['include'] = {str(venv.site)!r}"
    (venv.site / "moved.pth").write_text(moved)
    assert severities(quick()) == {"python-headers-missing": "error"}
    monkeypatch.setenv("CPATH", interview(sys.executable).include)
    assert severities(quick()) == {}


def test_setuptools_is_needed_only_if_torch_imports_it(venv, quick):
    venv.add_torch("2.13.0+cpu")
    assert severities(quick()) == {}
    (venv.site / "torch/utils").mkdir()
    (venv.site / "torch/utils/cpp_extension.py").write_text("import os\nimport setuptools\n")
    assert severities(quick()) == {"build-tool-missing": "error"}


def test_the_python_that_torchs_own_source_refuses(venv, quick):
    refusal = "raise RuntimeError('torch.compile is not supported on Python {}.{}+')".format(*sys.version_info)
    venv.add_torch("2.16.0+cpu", files={"torch/__init__.py": refusal})
    assert severities(quick()) == {"python-unsupported": "error"}


@pytest.mark.skipif(bool(find_library("libamdhip64.so")), reason="this machine has the HIP runtime")
def test_rocm_for_flydsl(venv, quick, write, tmp_path, monkeypatch):
    venv.add_torch("2.10.0+rocm7.0", hip="7.0.5")
    venv.add_triton("3.6.0", name="triton-rocm")
    venv.install("flydsl", "0.5.0", {"flydsl/__init__.py": ""})
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    assert [one["severity"] for one in quick()["findings"] if one["rule"] == "rocm-toolchain"] == ["warning"] * 2
    write("rocm/llvm/bin/ld.lld", "")
    write("rocm/lib/libamdhip64.so.7", "")
    assert severities(quick()) == {}


def test_a_cache_that_cannot_be_made(venv, quick, write, monkeypatch):
    venv.add_torch("2.13.0+cpu")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(write("a file", "") / "cache"))
    found = finding(quick(), "cache-unusable")
    assert found["severity"] == "error"
    assert found["evidence"][0].endswith("Not a directory")
    fixed = subprocess.check_output(f"{found['command']}; printf %s $TORCHINDUCTOR_CACHE_DIR", shell=True, text=True)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", fixed)
    assert severities(quick()) == {}


def test_a_cache_on_a_noexec_mount(venv, quick, monkeypatch):
    venv.add_torch("2.13.0+cpu")
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_flag=os.ST_NOEXEC))
    assert "noexec" in finding(quick(), "cache-unusable")["evidence"][0]


def test_only_torn_files_are_deleted(venv, quick, write):
    venv.add_torch("2.13.0+cpu")
    torn = [
        write("triton_cache_dir/A B/__grp__kernel.json", ""),
        write("torchinductor_cache_dir/ab/abc.best_config", '{"XBLOCK": 12'),
    ]
    sound = [write("triton_cache_dir/C/__grp__kernel.json", "{}"), write("triton_cache_dir/notes.json", "mine")]
    result = quick()
    assert severities(result) == {"cache-unusable": "warning"}
    for found in result["findings"]:
        if found["rule"] == "cache-unusable":
            subprocess.run(found["command"], shell=True, check=True)
    assert [path.exists() for path in (*torn, *sound)] == [False, False, True, True]
    assert severities(quick()) == {}
