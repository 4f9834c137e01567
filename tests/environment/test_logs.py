"""`explain FILE`, on the environment's failures."""

import pkgutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compilecheck.environment.log import spots
from compilecheck.rules.environment import torch_too_old
from compilecheck.rules.logs import SIGNS

from ..pastes import every_way, log_result, rules_in_log

SITE = "/venv/lib/python3.12/site-packages"


def raised(error, *files):
    frames = (f'  File "{file if file[0] == "/" else f"{SITE}/{file}"}", line 7, in f\n    g()\n' for file in files)
    return f"Traceback (most recent call last):\n{''.join(frames)}{error}\n"


NO_JSON = "json.decoder.JSONDecodeError: Expecting value: line 1 column 1 (char 0)"
BUILD_FAILED = raised("RuntimeError: Error building extension 'blend': [1/2] c++ -c main.cpp", "/app/build.py")
LOGS = {
    "torch-too-old": [
        raised("AttributeError: module 'torch.library' has no attribute 'wrap_triton'", "fused/rotary.py"),
        "ImportError: cannot import name 'fully_shard' from 'torch.distributed.fsdp' (/x/__init__.py)",
        "ModuleNotFoundError: No module named 'torch.nn.attention.flex_attention'",
        "AttributeError: type object 'torch._C.Tag' has no attribute 'cudagraph_unsafe'",
    ],
    "triton-skew": [
        raised("ImportError: cannot import name 'AttrsDescriptor' from 'triton.compiler.compiler' (/x/compiler.py)"),
        raised("ImportError: cannot import name 'never_seen' from 'triton.runtime.jit'", "torch/_inductor/x.py"),
        raised("TypeError: must be called with a dataclass type or instance", "torch/_inductor/runtime/hints.py"),
        "InductorError: AttributeError: 'KernelMetadata' object has no attribute 'cluster_dims'",
        "AttributeError: type object 'CompiledKernel' has no attribute 'launch_enter_hook'",
        raised("ModuleNotFoundError: No module named 'triton.ops'", "bitsandbytes/triton/matmul.py"),
        "ImportError: cannot import name 'triton_key'\nRuntimeError: Cannot find a working triton installation.",
        '{"log": "ImportError: cannot import name \\"triton_key\\" from \\"triton.compiler.compiler\\"\\n"}',
        "ImportError: cannot import name &#39;triton_key&#39; from &#39;triton.compiler.compiler&#39;",
    ],
    "triton-duplicate": ["ImportError: cannot import name 'intel' from 'triton._C.libtriton' (/x/libtriton.so)"],
    "triton-missing": ["E   ModuleNotFoundError: No module named 'triton'"],
    "triton-shadowed": [
        "ImportError: cannot import name 'Config' from 'triton' (unknown location)",
        "ImportError: cannot import name 'jit' from 'triton' (/app/triton.py)",
        "ModuleNotFoundError: No module named 'triton.language'; 'triton' is not a package",
    ],
    "python-unsupported": [
        "RuntimeError: Dynamo is not supported on Python 3.13+",
        "RuntimeError: torch.compile is not supported on Python < 3.13.3 built with GIL disabled.",
    ],
    "compiler-missing": [
        "RuntimeError: Failed to find C compiler. Please specify via CC environment variable.",
        "InductorError: RuntimeError: Compiler: cl is not found.",
        raised(
            "FileNotFoundError: [Errno 2] No such file or directory: 'cc9'",
            "torch/_inductor/runtime/autotune_cache.py",
            "triton/runtime/build.py",
            "/usr/lib/python3.12/subprocess.py",
        ),
        BUILD_FAILED + "/bin/sh: 1: c++: not found",
        "/usr/include/stdio.h:33:10: fatal error: stddef.h: No such file or directory",
    ],
    "python-headers-missing": [
        BUILD_FAILED + "main.cpp:1:10: fatal error: 'Python.h' file not found",
        "main.c(5): fatal error C1083: Cannot open include file: 'Python.h': No such file or directory",
    ],
    "build-tool-missing": [raised("ModuleNotFoundError: No module named 'setuptools'", "torch/utils/cpp_extension.py")],
    "cuda-toolchain": [
        "ptxas-blackwell fatal   : Value 'sm_110a' is not defined for option 'gpu-name'",
        "AssertionError: libcuda.so cannot found!",
        "/usr/bin/ld: cannot find -lcuda: No such file or directory",
        "RuntimeError: ('The detected CUDA version (%s) mismatches the version that was used to compilePyTorch',)",
        BUILD_FAILED + "nvcc fatal   : Unsupported gpu architecture 'compute_120'",
    ],
    "rocm-toolchain": [
        "RuntimeError: cannot locate libamdhip64.so after attempted paths []",
        "error: lld invocation failed",
    ],
    "gpu-unsupported": ["RuntimeError: CUDA error: no kernel image is available for execution on the device"],
    "cache-unusable": [
        raised(NO_JSON, "triton/runtime/cache.py", "/usr/lib/python3.12/json/decoder.py"),
        raised(NO_JSON, "torch/_inductor/remote_cache.py").replace("/", "\\"),
        raised("OSError: [Errno 30] Read-only file system: '/x'", "torch/_inductor/runtime/cache_dir_utils.py"),
        "ImportError: /tmp/torchinductor_me/ab/cab.so: failed to map segment from shared object",
    ],
    "extension-abi": [
        "OSError: /x/libops.so: undefined symbol: _ZN2at4_ops5zeros4callEN3c108ArrayRefINS2_6SymIntEEE",
        "RuntimeError: operator torchvision::nms does not exist",
        "ImportError: /conda/lib/libstdc++.so.6: version `GLIBCXX_3.4.30' not found (required by libtriton.so)",
    ],
    "extension-build": [BUILD_FAILED, BUILD_FAILED + "main.cpp:3:1: error: expected ';' before '}' token"],
    None: [
        raised(NO_JSON, "/app/config.py"),
        raised("KeyError: 'x'", "triton/runtime/cache.py") + raised(NO_JSON, "/app/config.py"),
        raised("TypeError: must be called with a dataclass type or instance", "/app/config.py"),
        raised("ModuleNotFoundError: No module named 'setuptools'", "/app/setup.py"),
        raised("AttributeError: 'JITFunction' object has no attribute 'lauch'", "/app/kernel.py"),
        "ImportError: /usr/lib/libfoo.so: failed to map segment from shared object",
        "/usr/bin/ld: cannot find -lcudart_static",
        "subprocess.CalledProcessError: Command '['gcc', '-lcuda']' returned non-zero exit status 1.",
        '        raise RuntimeError(\n            "Failed to find C compiler. Please specify via CC")\nE   KeyError: 1',
        "RuntimeError: Unsupported: bfloat16 on this device",
    ],
}


@pytest.mark.parametrize(("rule", "log"), [(rule, log) for rule, logs in LOGS.items() for log in logs])
def test_the_verdict_however_it_is_saved(rule, log):
    for way, content in every_way(log):
        assert rules_in_log(content) == ({rule} if rule else set()), way


def test_another_ranks_traceback_is_not_taken_for_this_ones():
    ours = [f"[rank0]: {line}" for line in raised(NO_JSON, "/app/config.py").splitlines()]
    theirs = [f"[rank1]: {line}" for line in raised(NO_JSON, "triton/runtime/cache.py").splitlines()]
    assert rules_in_log("\n".join([*ours[:-1], *theirs[1:-1], ours[-1]])) == set()
    assert rules_in_log("\n".join([*theirs[:-1], *ours, theirs[-1]])) == {"cache-unusable"}


def test_a_library_that_wants_another_triton_is_named():
    (found,) = log_result(LOGS["triton-skew"][5]).findings
    assert found.message.startswith("`bitsandbytes` needs `triton.ops`")
    assert found.command is None


def test_versions_beside_the_error_make_the_command_exact():
    report = f"{LOGS['triton-skew'][0]}\nPyTorch version: 2.6.0+cu124\n[pip3] triton==3.3.0"
    assert log_result(report).findings[0].command == "python -m pip install triton==3.2.0"


def test_the_compilers_first_error_and_the_users_line():
    errors = "main.cpp:5:44: error: \u2018apply\u2019 was not declared in this scope\nmain.cpp:9:1: error: other"
    (found,) = log_result(BUILD_FAILED + errors).findings
    assert found.evidence[1] == "main.cpp:5:44: error: 'apply' was not declared in this scope"
    assert "cpp_sources" in found.remedy
    assert (found.location.file, found.location.line) == ("/app/build.py", 7)


@pytest.mark.parametrize("filler", ["step 1 loss 2.3\n", "x"], ids=["lines", "one endless line"])
@pytest.mark.parametrize("offset", [-200, -60, -1, 0, 30])
def test_a_traceback_across_the_end_of_a_chunk(filler, offset):
    before = filler * ((2**21 + offset) // len(filler)) + "\n"
    (found,) = log_result(before + LOGS["cache-unusable"][0] + filler * 10_000).findings
    assert found.evidence[0].startswith(f"line {before.count(chr(10)) + 6}: json.decoder")


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["a Cue b", "cue cue", "", "x" * 40_000, "İ" * 9]), max_size=30),
    st.integers(1000, 200_000),
)
def test_each_line_with_a_cue_is_found_once_whatever_the_chunks(lines, size):
    text = "\n".join(lines)
    found = spots((text[at : at + size] for at in range(0, len(text), size)), ["cue"])
    assert [(spot.number, spot.line) for _, spot in found] == [
        (number, line) for number, line in enumerate(lines, 1) if "cue" in line.lower()
    ]


WORDS = sorted({word for logs in LOGS.values() for log in logs for word in log.splitlines()} | {s.cue for s in SIGNS})


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*WORDS, "\n", "\n", "\n"]) | st.text(), min_size=1))
def test_any_text_gives_a_verdict(words):
    result = log_result(("log " + " ".join(words)).encode(errors="replace"))
    assert result.findings or "recognises nothing" in result.notes[0]


NO_RUNTIME = "ImportError: libcudart.so.12: cannot open shared object file: No such file or directory"


@pytest.mark.parametrize(
    ("log", "rules"),
    [
        (
            'a.h(3): fatal error C1083: Datei (Include) kann nicht geöffnet werden: "omp.h": No such file',
            {"compiler-missing"},
        ),
        ("a.h(3): fatal error C1083: 无法打开包括文件: “algorithm”: No such file or directory", {"compiler-missing"}),
        ("main.cpp(1): fatal error C1034: stdio.h: no include path set", {"compiler-missing"}),
        ("main.cpp(1): fatal error C1083: Cannot open include file: 'mine/math.h': No such file", set()),
        ("torch==2.9.1+cu130\n" + raised(NO_RUNTIME, "fused/__init__.py"), {"extension-abi"}),
        ("torch==2.9.1+cu128\n" + raised(NO_RUNTIME, "fused/__init__.py"), set()),
        (raised(NO_RUNTIME, "fused/__init__.py", "torch/__init__.py"), set()),
        ("torch==2.9.1\nAttributeError: module 'torch.library' has no attribute 'triton_op'", set()),
    ],
)
def test_a_sign_depends_on_what_else_the_log_says(log, rules):
    assert set(rules_in_log(log)) == rules


def test_this_torch_has_what_the_table_says_it_has():
    import torch

    for release, names in torch_too_old.ADDED.items():
        for name in names.split():
            try:
                exists = pkgutil.resolve_name(f"torch.{name}") is not None
            except AttributeError:
                exists = False
            assert exists == (torch.__version__ >= release) or name == "library.impl_abstract", name
