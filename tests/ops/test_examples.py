"""examples/ops, with the real libraries they use."""

import os
import re
import runpy
import signal
import subprocess
import sys

import pytest
import torch

from .. import hip
from ..support import ROOT, needs, trace
from .support import compiled, python

EXAMPLES = ROOT / "examples/ops"
GPU = pytest.mark.gpu


@pytest.mark.parametrize(
    "name",
    [
        "ctypes_clamp",
        "linked_scale",
        pytest.param("inline_cummax", marks=[pytest.mark.libraries, needs("ninja")]),
        pytest.param("cuda_inline_axpy", marks=[GPU, needs("ninja")]),
        pytest.param("cupy_power", marks=[GPU, needs("cupy")]),
        pytest.param("ninetoothed_rms_norm", marks=[GPU, needs("ninetoothed")]),
    ],
)
def test_results_and_gradients(name):
    example = runpy.run_path(EXAMPLES / f"{name}.py")
    fn, reference = example["fn"], example["reference"]

    def results(function, inputs):
        output = function(*inputs)
        return output.clone(), torch.autograd.grad(output.sum(), inputs) if output.requires_grad else ()

    torch._dynamo.utils.counters.clear()
    # CUDA graphs come first, so that the kernel is built during their warm-up.
    for function in (compiled(fn, mode="reduce-overhead"), compiled(fn), fn):
        for _ in range(4):  # warm-up, capture and replays, each on new values
            inputs = example["example_inputs"]()
            torch.testing.assert_close(results(function, inputs), results(reference, inputs))
    if inputs[0].is_cuda:
        assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0
        assert torch._inductor.cudagraph_trees.get_container(0).tree_manager.roots


def test_they_pass_trace():
    results = trace("ctypes_clamp.py:fn", "linked_scale.py:fn", cwd=EXAMPLES).values()
    assert [(result["outcome"], result["findings"]) for result in results] == [("pass", [])] * 2


def test_the_linked_kernel_crashes_without_its_hook(tmp_path):
    for name in ("linked_scale.py", "linked_runtime.c"):
        (tmp_path / name).write_text((EXAMPLES / name).read_text().replace("post_load=connect,", ""))
    program = "import linked_scale as m; m.fn(*m.example_inputs())"
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == -signal.SIGSEGV


@pytest.mark.libraries
@needs("flydsl")
@pytest.mark.skipif(not hip.LINKER, reason="needs ld.lld-19 or newer")
def test_flydsl_launches_as_often_compiled_as_uncompiled(tmp_path):
    program = f"""
import ctypes, torch
from flydsl_scale import example_inputs, fn, scale

def report():
    print(*(ctypes.c_long.in_dll(ctypes.CDLL({hip.RUNTIME!r}), name).value for name in ("loads", "launches")))

scale.warm_up(*example_inputs(), 3)
report()
for backend in ("inductor", "aot_eager", None):
    for _ in range(2):
        (torch.compile(fn, backend=backend, fullgraph=True) if backend else fn)(*example_inputs())
    report()
"""
    output = python("-c", program, PYTHONPATH=str(EXAMPLES), **hip.with_stand_in(tmp_path)).stdout
    assert output.splitlines() == ["0 0", "2 4", "2 8", "2 12"]


@pytest.mark.libraries
@needs("flydsl")
@pytest.mark.skipif(not hip.LINKER, reason="needs ld.lld-19 or newer")
def test_a_launch_on_the_stand_in_is_not_audited(tmp_path):
    variables = os.environ | hip.with_stand_in(tmp_path)
    (result,) = trace("flydsl_scale.py:fn", "--backend", "eager", cwd=EXAMPLES, env=variables).values()
    assert (result["findings"], result["probes"]) == ([], {})
    inert = [gap["what"] for gap in result["not_checked"] if "computes nothing" in gap["reason"]]
    assert inert == ["`examples::fly_scale`", "`examples::fly_double`"]


def test_the_manuals_examples_run(load):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference/wrappers.md").read_text(), re.DOTALL)
    first, second, third = map(load, blocks)
    assert third.tile.cache_info().misses == 1
    assert first.cumsum(torch.ones(3)).tolist() == [1, 2, 3]
    assert second.y.tolist() == [1, 1, 1]
