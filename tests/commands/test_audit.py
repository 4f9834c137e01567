"""The audit as the command runs it: in a worker of its own, and with `--repro`."""

import ast
import json
from collections import Counter
from pathlib import Path

import pytest

from compilecheck.commands.results import repro

from .. import warm
from ..support import ROOT, run, run_here, trace

KERNELS = """
import ctypes, os, time
import torch

def op(name, kernel, fake=lambda x: x.new_empty(x.shape)):
    torch.library.define(f"kernels::{name}", "(Tensor x) -> Tensor")
    torch.library.impl(f"kernels::{name}", "cpu", kernel)
    torch.library.register_fake(f"kernels::{name}", fake)
    return getattr(torch.ops.kernels, name)

def crashing(x):
    if x.shape[1] == 17:
        ctypes.string_at(0)
    return x.contiguous() if len(x) == 5 else x.contiguous() + 1

def hanging(x):
    while x.shape[1] == 17:
        time.sleep(1)
    return x.contiguous()

def overrunning(x):
    out = x.new_zeros(x.shape)
    ctypes.memset(out.data_ptr() - 16, 1, 16)  # the allocator's own header
    return out

crashes, hangs, overruns = op("crashes", crashing), op("hangs", hanging), op("overruns", overrunning)

def example_inputs():
    return (torch.randn(4, 16),)
"""
CASES = "tests.probes.audit.faulty"
ONE_OF_EACH_KIND = [
    "write_to_a_list", "reused_output", "fake_with_another_dtype", "strided_write_in_place", "tail_of_an_out_parameter",
    "zeros_past_an_argument", "gradient_dropped", "function_around_ops", "strided_incoming_gradient",
    "value_fixed_while_tracing", "read_after_a_break",
]  # fmt: skip
RUN_EACH = """
import os, runpy, sys, torch._dynamo, torch._inductor.codecache
for script in sys.argv[1:]:
    if os.fork() == 0:
        try:
            runpy.run_path(script)
        except Exception as error:
            print(type(error).__name__, flush=True)
        sys.stdout.flush()
        os._exit(0)
    os.wait()
"""


def rules(result):
    return [finding["rule"] for finding in result["findings"]]


def gaps(result):
    return {gap["what"]: gap["reason"] for gap in result["not_checked"]}


def test_crashes_do_not_become_the_outcome_and_runs_repeat(write):
    write("kernels.py", KERNELS)
    results = trace("kernels.py:crashes", "kernels:crashes", "kernels.py:overruns", "--backend", "eager")
    crashes, again, overruns = results.values()
    assert (crashes["outcome"], rules(crashes)) == ("findings", ["undeclared-alias"])
    assert gaps(crashes)["the kernels with `args[0]` as f32[4,17]"] == "the process was killed by SIGSEGV"
    assert (again["findings"], again["not_checked"]) == (crashes["findings"], crashes["not_checked"])

    assert (overruns["outcome"], rules(overruns)) == ("findings", ["out-of-bounds-write"])
    assert "was killed by" in overruns["notes"][0]


@pytest.mark.slow
def test_findings_survive_a_hang(write):
    write("kernels.py", KERNELS)
    (result,) = trace("kernels.py:hangs", "--backend", "eager", "--timeout", 12).values()
    assert (result["outcome"], rules(result)) == ("findings", ["undeclared-alias"])
    assert "stopped after" in gaps(result)["the kernels with `args[0]` as f32[4,17]"]
    assert "the rest of the audit" in gaps(result)


def test_quick_is_a_setting_that_the_command_line_overrides(write):
    write("kernels.py", KERNELS)
    write("pyproject.toml", '[tool.compilecheck]\nquick = true\nbackends = "eager"\ntargets = "kernels.py:crashes"')
    assert [rules(*trace(*more).values()) for more in ([], ["--audit"])] == [[], ["undeclared-alias"]]


def test_each_script_shows_its_fault_without_compilecheck(write, monkeypatch):
    targets = ", ".join(f'{{target = "{CASES}:{name}", inputs = "{CASES}:{name}.inputs"}}' for name in ONE_OF_EACH_KIND)
    write("pyproject.toml", f"[tool.compilecheck]\ntargets = [{targets}]")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    results = trace("--backend", "eager", "--repro", "new/folder").values()
    findings = [finding for result in results for finding in result["findings"] if finding["rule"] != "ctypes"]
    scripts = [finding["repro"] for finding in findings]
    assert len(set(scripts)) == len(ONE_OF_EACH_KIND) + 1
    assert not [script for script in scripts if "import compilecheck" in Path(script).read_text()]

    done = warm.python("-c", RUN_EACH, *scripts)
    expected = ["OpCheckError" if finding["rule"] == "fake-mismatch" else "AssertionError" for finding in findings]
    assert [line for line in done.stdout.splitlines() if not line.endswith(":")] == expected, done.stderr


def test_the_modules_that_scripts_are_made_from_define_no_name_twice():
    bodies = (ast.parse((ROOT / "compilecheck" / name).read_text()).body for name in repro._SOURCES)
    definitions = [node for body in bodies for node in body if not isinstance(node, ast.Import | ast.ImportFrom)]
    counts = Counter(name for node in definitions for name in repro._names_bound(node))
    assert [name for name, count in counts.items() if count > 1] == []


MODEL = """
import torch

@torch.compiler.assume_constant_result
def peak(x):
    return int(x.abs().max() * 100)

@torch.library.custom_op("odd::label", mutates_args=())
def label(x: torch.Tensor, text: str) -> torch.Tensor:
    return x.contiguous().clamp_(min=0) + 1

label.register_fake(lambda x, text: x.new_empty(x.shape))

class Model(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x, *, text):
        return label(x * self.gain, text) / peak(x)

def get_init_inputs():
    return [2]

def example_inputs():
    return {"x": torch.randn(3), "text": "\\"\\"\\"\\nraise SystemExit(7)\\n\'\'\'"}
"""


def test_scripts_pass_once_the_fault_is_fixed_and_spare_other_files(write):
    source, mine = write("my models/token.py", MODEL), write("out/target_token_Model_wrong_result.py", "# mine")
    (result,) = trace("my models/token.py:Model", "--backend", "eager", "--repro", "out").values()
    scripts = [finding["repro"] for finding in result["findings"]]
    assert scripts == ["out/odd_label_undeclared_mutation.py", "out/target_token_Model_wrong_result_2.py"]
    assert mine.read_text() == "# mine"

    def outcomes():
        return warm.python("-c", RUN_EACH, *scripts).stdout

    assert outcomes() == "AssertionError\n" * 2
    source.write_text(MODEL.replace("clamp_", "clamp").replace("/ peak(x)", "/ x.abs().max()"))
    assert outcomes() == "The fault does not show.\n" * 2


def test_an_argument_without_a_literal_gets_a_note_instead_of_a_script(write):
    write("kernels.py", MODEL.replace("*, text):", "*, text, extra):").replace('{"x":', '{"extra": object(), "x":'))
    done = run_here("trace", "kernels.py:Model", "--backend", "eager", "--repro", "out", "--format", "json")
    finding = json.loads(done.stdout)["results"][0]["findings"][-1]
    assert (finding["repro"], "`extra` cannot be written as Python" in finding["notes"][-1]) == (None, True)


@pytest.mark.parametrize("folder", ["kernels.py", "kernels.py/below"])
def test_a_folder_that_cannot_be_made_is_refused_at_once(write, folder):
    write("kernels.py", KERNELS)
    done = run("trace", "kernels.py:crashes", "--repro", folder)
    assert (done.returncode, "--repro: cannot make the folder" in done.stderr) == (2, True)
