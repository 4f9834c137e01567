"""The examples, with the real libraries they use."""

import os

import pytest

from compilecheck.rules.catalog import RULES

from . import hip
from .support import ROOT, needs, trace


def example(name, *functions, options=(), **environment):
    targets = [f"examples/{name}.py:{function}" for function in functions]
    results = trace(*targets, *options, cwd=ROOT, env={**os.environ, **environment}).values()
    assert [result["problem"] for result in results] == [None] * len(targets)
    return list(results)


def causes(result):
    return [(f["rule"], f["library"], f["boundary"] and f["boundary"]["function"]) for f in result["findings"]]


@pytest.mark.slow
def test_ctypes():
    (broken,), (fixed,) = example("softplus", "fn"), example("softplus_by_hand", "fn")
    assert [rule for rule, _, _ in causes(broken)] == ["subprocess", "ctypes", "ctypes"]
    assert {boundary for _, _, boundary in causes(broken)} == {"softplus"}
    assert [backend["status"] for backend in fixed["backends"].values()] == ["pass"] * 3


@pytest.mark.libraries
@needs("numba")
def test_numba():
    broken, fixed = example("numba_average", "broken", "fixed")
    assert (causes(broken), fixed["outcome"]) == ([("native-call", "numba", "average")], "pass")


@pytest.mark.libraries
@needs("ninja")
def test_pybind():
    broken, fixed = example("pybind_cummax", "broken", "fixed")
    assert (causes(broken), fixed["outcome"]) == ([("native-call", None, "broken")], "pass")


@pytest.mark.libraries
@needs("triton")
def test_triton_in_its_interpreter(write):
    (result,) = example("triton_square", "fn", TRITON_INTERPRET="1")
    assert (causes(result), list(result["probes"])) == ([("needs-gpu", "triton", None)], ["fn"])
    write("bad.py", RULES["needs-gpu"].bad)
    (result,) = trace("bad.py:fn", env={**os.environ, "TRITON_INTERPRET": "1"}).values()
    assert causes(result) == [("needs-gpu", "triton", None)]


@pytest.mark.libraries
@needs("flydsl")
@pytest.mark.skipif(not hip.LINKER, reason="needs ld.lld-19 or newer")
def test_flydsl(tmp_path):
    (result,) = example("flydsl_add", "broken", COMPILE_ONLY="1", **hip.with_linker(tmp_path))
    rules = [rule for rule, _, _ in causes(result)]
    assert len(rules) == len(set(rules))
    assert {"subprocess", "source-inspection", "native-call"} <= set(rules)
    assert {cause[1:] for cause in causes(result)} == {("flydsl", "add")}


@pytest.mark.gpu
@needs("triton")
def test_triton_on_a_gpu(write):
    (result,) = example("triton_square", "fn", options=("--device", "cuda", "--mode", "reduce-overhead"))
    assert (result["outcome"], result["findings"]) == ("pass", [])
    write("good.py", RULES["needs-gpu"].good)
    assert trace("good.py:fn", "--device", "cuda")["good.py:fn"]["outcome"] == "pass"


@pytest.mark.gpu
@needs("ninetoothed")
def test_ninetoothed_on_a_gpu():
    broken, fixed = example("ninetoothed_add", "broken", "fixed")
    breaks = [cause for cause in causes(broken) if cause[0] != "index-overflow"]  # its kernels have 32-bit offsets
    assert {finding["library"] for finding in fixed["findings"]} == {"ninetoothed"}
    assert {cause[1:] for cause in breaks} == {("ninetoothed", "build")}, breaks
    assert fixed["outcome"] == "pass"


@pytest.mark.gpu
def test_models_and_faults_on_a_gpu(write):
    write(
        "m.py",
        """
        import ctypes, torch
        model = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        def out_of_range(x):
            return x[torch.full((1,), 1000, device=x.device)]
        class Foreign(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                print("forward")
                return x + 1
            @staticmethod
            def backward(ctx, grad):
                ctypes.c_int(1)
                return grad
        """,
    )
    options = ("-i", "f32[2,16,64]:grad", "--device", "cuda")
    faulty, model, foreign = trace("m:out_of_range", "m:model", "m:Foreign", *options).values()
    assert (faulty["outcome"], model["outcome"]) == ("target-error", "pass")
    assert model["backends"]["inductor"]["backward"]
    assert [finding["rule"] for finding in foreign["findings"]] == ["side-effect", "ctypes"]
