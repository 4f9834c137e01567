"""`env --quick` on triton's installation. Importing the made-up torch or triton would end the process."""

import shlex
import shutil
import subprocess

import pytest

from ..venvs import TRITON_KEY, finding, severities

CODECACHE = {"torch/_inductor/codecache.py": TRITON_KEY}


def steps(result, rule):
    return [shlex.split(step) for step in finding(result, rule)["command"].split(" && ")]


def test_a_matched_pair_is_quiet(venv, quick):
    venv.add_torch(pin='triton==3.3.1; platform_system == "Linux"', files=CODECACHE)
    venv.add_triton("3.3.1")
    venv.install("tritonclient", "2.60.0", {"tritonclient/__init__.py": ""})
    assert severities(quick()) == {}
    assert quick()["facts"]["triton"] == "triton 3.3.1; torch wants triton==3.3.1"


@pytest.mark.parametrize("pin", ["triton==3.3.1", None])
def test_skew_with_its_proof_and_command(venv, quick, pin):
    venv.add_torch(pin=pin, files=CODECACHE)
    venv.add_triton("3.5.0")
    result = quick()
    assert severities(result) == {"triton-skew": "error"}
    source, proof = finding(result, "triton-skew")["evidence"]
    assert ("metadata" if pin else "table") in source
    assert proof.startswith("torch/_inductor/codecache.py:4 imports triton_key from triton.compiler.compiler")
    assert steps(result, "triton-skew") == [[str(venv.python), "-m", "pip", "install", "triton==3.3.1"]]


def test_a_skew_that_no_table_knows(venv, quick):
    venv.add_torch("2.31.0+cu150", files={"torch/_inductor/runtime/compat.py": "from triton.runtime import Launcher"})
    venv.add_triton("5.0.0")
    result = quick()
    assert severities(result) == {"triton-skew": "error"}
    assert "imports Launcher from triton.runtime" in finding(result, "triton-skew")["evidence"][0]


@pytest.mark.parametrize(
    ("torch", "pin", "triton", "expected"),
    [
        ("2.7.1+cu126", "triton==3.3.1", "3.3.0", {}),
        ("2.7.1+cu126", "triton==3.3.1", "3.4.0", {"triton-skew": "error"}),
        ("2.7.1+cpu", None, "3.4.0", {}),
        ("2.7.1+cpu", None, "3.5.0", {"triton-skew": "error"}),
        ("2.13.0+cpu", None, "3.5.0", {}),
        ("2.16.0+cu132", "triton~=3.9.0", "3.9.2", {}),
        ("2.13.0+cu130", "triton==3.8.0", "3.8.0", {}),
        ("2.31.0+cu150", None, "5.0.0", {}),
        ("2.31.0+cu150", "triton>=5.1", "5.0.0", {"triton-skew": "error"}),
    ],
)
def test_severity_follows_the_evidence(venv, quick, torch, pin, triton, expected):
    venv.add_torch(torch, pin=pin)
    venv.add_triton(triton)
    assert severities(quick()) == expected


def test_two_providers_are_told_apart_by_their_files(venv, quick):
    venv.add_torch(pin="triton==3.3.1")
    venv.add_triton("3.3.1")
    venv.add_triton("3.2.0", name="some-fork")
    result = quick()
    assert severities(result) == {"triton-skew": "error", "triton-duplicate": "error"}
    assert "some-fork 3.2.0" in finding(result, "triton-skew")["message"]
    assert [line.partition(" Python")[0] for line in finding(result, "triton-duplicate")["evidence"]] == [
        "some-fork 3.2.0: 7 of its 7",
        "triton 3.3.1: 3 of its 7",
    ]
    pip = [str(venv.python), "-m", "pip"]
    assert (
        steps(result, "triton-duplicate")
        == steps(result, "triton-skew")
        == [
            [*pip, "uninstall", "-y", "some-fork", "triton"],
            ["rm", "-rf", str(venv.site / "triton")],
            [*pip, "install", "triton==3.3.1"],
        ]
    )


def test_a_triton_hidden_further_down_the_path_is_no_duplicate(venv, quick, tmp_path):
    venv.add_torch(pin="triton==3.3.1")
    venv.add_triton("3.2.0", name="pytorch-triton")
    (tmp_path / "system").mkdir()
    for entry in venv.site.glob("*triton*"):
        entry.rename(tmp_path / "system" / entry.name)
    (venv.site / "system.pth").write_text(str(tmp_path / "system"))
    venv.add_triton("3.3.1")
    assert severities(quick()) == {}


def test_commands_for_uv(venv, quick):
    venv.add_torch(pin="triton==3.3.1", installer="uv")
    venv.add_triton("3.5.0", installer="uv")
    assert steps(quick(), "triton-skew") == [["uv", "pip", "install", "--python", str(venv.python), "triton==3.3.1"]]


def test_commands_for_conda_with_a_triton_from_pip(venv, quick, program):
    program("conda", "")
    (venv.folder / "conda-meta").mkdir()
    venv.add_torch(installer="conda")
    venv.add_triton("3.5.0")
    assert steps(quick(), "triton-skew") == [
        [str(venv.python), "-m", "pip", "uninstall", "-y", "triton"],
        ["conda", "install", "--yes", "--prefix", str(venv.folder), "-c", "conda-forge", "triton=3.3"],
    ]


def test_a_nightly_is_fixed_from_its_own_index(venv, quick):
    venv.add_torch("2.10.0.dev20251024+cu130", pin="pytorch-triton==3.5.0+git7416ffcb")
    ((*_, requirement, _, index),) = steps(quick(), "triton-missing")
    assert requirement == "pytorch-triton==3.5.0+git7416ffcb"
    assert index.endswith("/whl/nightly/cu130")


def test_no_triton_matters_only_with_a_gpu(venv, quick, program, monkeypatch):
    venv.add_torch(pin="triton==3.3.1")
    assert severities(quick()) == {"triton-missing": "warning"}
    program("nvidia-smi", "NVIDIA L4, 8.9")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert severities(quick())["triton-missing"] == "error"


@pytest.mark.parametrize(
    ("torch", "built_with", "expected"),
    [("2.7.1+xpu", {"xpu": "20250004"}, {"triton-wrong-vendor"}), ("2.7.1+rocm6.3", {"hip": "6.3.4"}, set())],
)
def test_stock_triton_suits_rocm_but_not_xpu(venv, quick, torch, built_with, expected):
    venv.add_torch(torch, **built_with)
    venv.add_triton("3.3.1")
    assert severities(quick()).keys() - {"rocm-toolchain"} == expected


@pytest.mark.parametrize("name", ["triton.py", "triton/__init__.py"])
def test_a_local_file_shadows_it_until_the_command_is_run(venv, quick, write, name):
    venv.add_torch(pin="triton==3.3.1", files=CODECACHE)
    venv.add_triton("3.3.1")
    write(name, "raise SystemExit")
    write("json.py", "raise SystemExit")
    result = quick()
    assert severities(result) == {"triton-shadowed": "error"}
    subprocess.run(finding(result, "triton-shadowed")["command"], shell=True, check=True)
    assert severities(quick()) == {}


def test_a_local_folder_matters_only_when_no_triton_is_installed(venv, quick, write):
    venv.add_torch("2.13.0+cpu")
    write("triton/kernels.py", "")
    result = quick()
    assert severities(result) == {"triton-shadowed": "error"}
    assert steps(result, "triton-shadowed")[0][0] == "mv"
    venv.add_triton("3.7.1")
    assert severities(quick()) == {}


def test_what_uninstalling_one_of_two_leaves(venv, quick):
    venv.add_torch(pin="triton==3.3.1")
    venv.add_triton("3.3.1", name="pytorch-triton")
    (venv.site / "triton/__init__.py").unlink()
    result = quick()
    assert severities(result) == {"triton-shadowed": "error"}
    assert [step[-1] for step in steps(result, "triton-shadowed")] == [
        "pytorch-triton",
        str(venv.site / "triton"),
        "triton==3.3.1",
    ]
    shutil.rmtree(venv.site / "triton")
    assert [step[3] for step in steps(quick(), "triton-missing")] == ["uninstall", "install"]


def test_leftovers_beside_a_cpu_build_are_only_deleted(venv, quick):
    venv.add_torch("2.13.0+cpu")
    (venv.site / "triton/__pycache__").mkdir(parents=True)
    subprocess.run(finding(quick(), "triton-shadowed")["command"], shell=True, check=True)
    assert severities(quick()) == {}


def test_broken_metadata_is_no_crash(venv, quick):
    venv.add_torch("2.7.1+cu126.built-by_us!", pin="triton=>3")
    venv.add_triton("3.3.1")
    for name in ("empty-1.0.dist-info", "~riton-3.5.0.dist-info", "odd.egg-info"):
        (venv.site / name).mkdir()
    (venv.site / "empty-1.0.dist-info/RECORD").write_bytes(b'\xff\0"triton\n')
    (venv.site / "noisy.pth").write_text("import sys; print('hello', end='')")
    assert severities(quick()) == {}


def test_nothing_is_changed(venv):
    venv.add_torch(pin="triton==3.3.1", files=CODECACHE)
    venv.add_triton("3.5.0")

    def everything():
        return {path: path.lstat().st_mtime_ns for path in venv.folder.parent.rglob("*")}

    before = everything()
    assert venv.check("env", "--quick")["outcome"] == "findings"
    assert everything() == before


def test_no_torch(venv):
    result = venv.check("env")
    assert (result["outcome"], result["problem"]["message"]) == (
        "target-error",
        f"torch is not installed for {venv.python}",
    )
