import subprocess
import sys

import pytest

from ...support import ROOT, needs, trace

pytestmark = [pytest.mark.gpu, needs("triton")]


def audited(op, folder, spec="f32[4,16]@cuda"):
    arguments = f"tests.probes.audit.on_gpu:{op}", "-i", spec, "--backend", "eager", "--repro", folder
    (result,) = trace(*arguments, cwd=ROOT).values()
    assert list(result["probes"]) == [f"on_gpu::{op}"], result
    return result["findings"], {gap["what"]: gap["reason"] for gap in result["not_checked"]}


@pytest.mark.parametrize("op", ["right", "atomic", "joins_its_own_stream"])
def test_right_kernels_are_quiet_and_wholly_checked(op, tmp_path):
    assert audited(op, tmp_path) == ([], {})


@pytest.mark.parametrize(
    ("op", "rules"), [("squared_in_tf32", []), ("squared_with_half_a_gradient", ["wrong-gradient"])]
)
def test_the_gradient_of_a_kernel_that_rounds_to_tf32_is_checked(op, rules, tmp_path):
    findings, gaps = audited(op, tmp_path, "f32[32,32]@cuda:grad")
    assert ([finding["rule"] for finding in findings], gaps) == (rules, {})


def test_an_op_that_waits_for_the_gpu_is_not_captured(tmp_path):
    findings, gaps = audited("waits", tmp_path)
    assert (findings, list(gaps)) == ([], ["`on_gpu::waits` under CUDA graphs"])


@pytest.mark.parametrize(
    ("op", "rule", "evidence"),
    [
        ("unmasked", "out-of-bounds-write", "12 elements past the end"),
        ("skips_the_tail", "uninitialized-output", "4 of 68 elements"),
        ("ignores_strides", "assumes-contiguous", "strides (1, 4)"),
        ("on_the_default_stream", "wrong-stream", "A CUDA graph replays it wrongly too"),
    ],
)
def test_a_fault_is_found_and_its_script_shows_it(op, rule, evidence, tmp_path):
    (finding,), _ = audited(op, tmp_path)
    assert (finding["rule"], finding["severity"]) == (rule, "error")
    assert evidence in finding["evidence"][-1]
    done = subprocess.run([sys.executable, finding["repro"]], capture_output=True, text=True)
    assert "AssertionError" in done.stderr


def test_the_audit_goes_on_after_a_gpu_fault(tmp_path):
    findings, gaps = audited("faults_on_one_shape", tmp_path)
    assert gaps == {"the kernels with `x` as f32[4,17]": "the GPU reported a fault"}
    assert [finding["rule"] for finding in findings] == ["uninitialized-output"]
