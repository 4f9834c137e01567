"""`env --from`."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compilecheck.model.errors import UsageError

from ..pastes import ENCODINGS, SPELLINGS, alarms, every_way, listing_result

FORMATS = {
    "pip freeze": "{}=={}",
    "pip list": "{:24} {}",
    "editable": "{:24} {:12} /home/me/src",
    "from a wheel": lambda name, version: (
        f"{name} @ file:///w/{name.replace('-', '_')}-{version.replace('+', '%2B')}-cp312-cp312-any.whl#sha256=a"
    ),
    "conda list": "{:24} {:12} pypi_0    pypi",
    "conda export": "  - {}={}=pypi_0",
    "collect_env": "[pip3] {}=={}",
    "uv": " + {}=={}",
    "uv tree": "├── {} v{}",
    "pip show": "Name: {}\nVersion: {}\nSummary: words\n---",
    "JSON": lambda name, version: json.dumps({"name": name, "version": version}, indent=2),
    "bullets": "- **{}**: `{}`",
    "a table": "| {} | {} |",
    "requirements": "{}=={} ; sys_platform == 'linux'  # via torch",
}
COLLECT_ENV = """\
PyTorch version: {torch}
CUDA used to build PyTorch: {cuda}
ROCM used to build PyTorch: N/A
OS: Ubuntu 24.04.2 LTS (x86_64)
GCC version: {gcc}
Clang version: Could not collect
Python version: {python} (main, Oct 14 2025, 21:27:55) [GCC 13.3.0] (64-bit runtime)
Python platform: Linux-6.8.0-60-generic-x86_64-with-glibc2.39
Is CUDA available: True
CUDA runtime version: 11.5.119
GPU models and configuration:
GPU 0: {gpu}
Versions of relevant libraries:
[pip3] numpy==2.3.5
{packages}
"""


def collect_env(**changes):
    healthy = {"torch": "2.9.1+cu128", "cuda": "12.8", "gcc": "13.3.0", "python": "3.13.5", "gpu": "NVIDIA L4"}
    return COLLECT_ENV.format(**{**healthy, "packages": "[pip3] torch==2.9.1\n[pip3] triton==3.5.1", **changes})


def spelled(packages, form):
    form = FORMATS[form]
    return "".join((form if callable(form) else form.format)(*package.split()) + "\n" for package in packages)


CASES = [
    ("torch 2.7.1\ntriton 3.3.1", set()),
    ("torch 2.7.1\ntriton 3.5.0", {"triton-skew"}),
    ("torch 2.7.1+cpu\ntriton 3.5.0", {"triton-skew"}),
    ("torch 2.7.1+cpu\ntriton 3.4.0", set()),
    ("torch 2.9.1+cu128\ntriton 3.6.0", {"triton-skew"}),
    ("torch 2.4.1+cu124\ntriton-windows 3.1.0.post17", set()),
    ("torch 2.7.1+cu128\ntriton-windows 3.3.0.post19", set()),
    ("torch 2.10.0.dev20251024+cu130\npytorch-triton 3.5.0+git7416ffcb", set()),
    ("torch 2.10.0.dev20251024+cu130\ntriton 3.2.0", {"triton-skew"}),
    ("torch 2.7.0a0+79aa17489c.nv25.4\npytorch-triton 3.2.0+git4b3bb1f8b.nvinternal", set()),
    ("torch 2.7.0a0+79aa17489c.nv25.4\npytorch-triton 3.2.0+git4b3\ntriton 3.5.0", {"triton-skew", "triton-duplicate"}),
    ("torch 2.8.0+rocm6.4\ntriton 3.4.0", set()),
    ("torch 2.8.0+rocm6.4\npytorch-triton-rocm 3.4.0\ntriton 3.4.0", {"triton-duplicate"}),
    ("torch 2.8.0+xpu\npytorch-triton-xpu 3.4.0", set()),
    ("torch 2.8.0+xpu\ntriton 3.4.0", {"triton-wrong-vendor"}),
    ("torch 2.8.0+cu128\npytorch-triton-rocm 3.4.0", {"triton-wrong-vendor"}),
    ("torch 2.8.0+cu128\nsympy 1.14.0\ntritonclient 2.60.0", {"triton-missing"}),
    ("torch 2.8.0+cu128\ntorchvision 0.23.0+cu128", set()),
    ("torch 2.8.0\nsympy 1.14.0", set()),
    ("torch 2.19.0+cu140\ntriton 4.1.0\npython 3.17.0", set()),
    ("python 3.13.1 h1234567_0\npytorch 2.5.1 py3.13_cpu_0 pytorch", {"python-unsupported"}),
    ("pytorch 2.5.1 py3.11_cuda12.4_cudnn9.1.0_0 pytorch\ntorchtriton 3.1.0 py311 pytorch\ntriton 3.1.0", set()),
    ("Successfully installed sympy-1.14.0 torch-2.7.1 triton-3.5.0", {"triton-skew"}),
    (" - triton==3.3.1\n + triton==3.5.0\n + torch==2.7.1", {"triton-skew"}),
    (collect_env(), set()),
    (collect_env(python="3.14.0"), {"python-unsupported"}),
    (collect_env(python="3.13.1 experimental free-threading build"), {"python-unsupported"}),
    (collect_env(gpu="NVIDIA GeForce GTX 1080 Ti"), {"gpu-unsupported"}),
    (collect_env(gpu="NVIDIA GeForce GTX 1660"), set()),
    (collect_env(gcc="Could not collect"), {"compiler-missing"}),
    (collect_env(packages="[pip3] torch==2.9.1"), {"triton-missing"}),
    (collect_env(packages="[pip3] torch==2.9.1", torch="2.9.1", cuda="None"), set()),
    (collect_env(packages="[pip3] triton==3.5.1\n[conda] triton 3.1.0 pypi_0 pypi"), set()),
]


@pytest.mark.parametrize(("listing", "expected"), CASES)
def test_the_verdict_however_it_is_saved(listing, expected):
    for way, content in every_way(listing):
        assert alarms(listing_result(content)) == expected, way


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.permutations(
        ["torch 2.7.1+cu128", "triton 3.5.0", "torch-geometric 2.6.1", "tritonclient 2.60.0", "sympy 1.14.0"]
    ),
    st.sampled_from(sorted(FORMATS)),
    st.sampled_from(sorted(SPELLINGS)),
    st.sampled_from(sorted(ENCODINGS)),
)
def test_every_format_gives_the_same_facts(packages, form, spelling, encoding):
    result = listing_result(ENCODINGS[encoding](SPELLINGS[spelling](spelled(packages, form))))
    assert result.facts["torch"] == "2.7.1+cu128, built for CUDA 12.8"
    assert result.facts["triton"] == "triton 3.5.0; torch wants triton==3.3.1"


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([*collect_env().split(), "\n", "\n", "==", "torch", "9" * 5000, "1.2.", "\0"]) | st.text())
)
def test_any_text_gives_a_verdict_or_a_clear_error(words):
    try:
        assert listing_result(" ".join(words).encode(errors="replace")).facts["torch"]
    except UsageError as error:
        assert "listing" in str(error) or "pip list" in str(error)  # noqa: PT017


def test_a_newer_release_is_unknown():
    gaps = {gap.what: gap.reason for gap in listing_result("torch==2.19.0\ntriton==4.1.0").not_checked}
    assert "newer than the table" in gaps["triton's release"]


@pytest.mark.parametrize(
    ("listing", "command"),
    [
        ("Using Python 3.12.1 environment at: /v\ntorch 2.7.1\ntriton 3.5.0", "uv pip install triton==3.3.1"),
        ("torch 2.7.1+cu128\ntriton-windows 3.4.0.post20", "python -m pip install triton-windows==3.3.*"),
        ("torch 2.14.0+cu130\ntriton 3.7.1", "python -m pip install 'triton==3.8.*'"),
        (
            "pytorch 2.5.1 py3.11_cuda12.4_0 pytorch\ntriton 3.2.0 pypi_0 pypi",
            "python -m pip uninstall -y triton && conda install --yes -c pytorch torchtriton=3.1",
        ),
    ],
)
def test_the_command_suits_the_installer(listing, command):
    assert listing_result(listing).findings[0].command == command


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "lists no packages"),
        ("numpy==2.0.0", "names no version of torch"),
        ("torch>=2.7\ntriton", "names no version of torch"),
        ("torch==2.7.1\n\ntorch==2.9.0", r"both torch 2.7.1 \(line 1\) and 2.9.0 \(line 3\)"),
        (b"\x1f\x8b\x08\0", "compressed"),
    ],
)
def test_what_cannot_be_judged(content, complaint):
    with pytest.raises(UsageError, match=complaint):
        listing_result(content)


CONDA = [
    ("pytorch", "2.5.1", "py3.12_cuda12.4_cudnn9.1.0_0"),
    ("torchtriton", "3.2.0", "py312"),
    ("sympy", "1.13", "py_0"),
]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([{"build_string": build, "name": name, "version": at} for name, at, build in CONDA], indent=2),
        json.dumps([{"version": at, "name": name, "build_string": build} for name, at, build in CONDA]),
        json.dumps({"name": "base", "dependencies": list(map("=".join, CONDA))}, indent=2),
        "name: base\ndependencies:\n" + "".join(f"  - pytorch/linux-64::{'='.join(row)}\n" for row in CONDA),
        "# platform: linux-64\n" + "".join(f"{'='.join(row)}\n" for row in CONDA),
    ],
    ids=["list --json", "on one line", "env export --json", "with channels", "list --export"],
)
def test_condas_listings_give_condas_command(text):
    (finding,) = listing_result(text).findings
    assert (finding.rule, "conda install" in finding.command) == ("triton-skew", True)


def test_an_extension_for_another_cuda_is_seen_in_its_version():
    text = "torch==2.9.1+cu130\ntriton==3.5.1\nfused==2.8+cu12torch2.9\ntorchvision==0.24.1+cu128\nother==1.0+cu132\n"
    found = [(finding.message.split()[0], finding.severity.value) for finding in listing_result(text).findings]
    assert found == [("`torchvision`", "error"), ("`fused`", "warning")]
