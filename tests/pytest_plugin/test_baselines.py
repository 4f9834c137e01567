import json

import pytest

from ..support import run as command

SUITE = """
import torch
from kernels import *

def test_noisy(): compiled(noisy)(torch.ones(3))
def test_looped(): compiled(looped)(torch.ones(3))
def test_locked(assert_compiles): assert_compiles(locked, torch.ones(3), backends="eager")
"""


@pytest.mark.slow
def test_a_baseline_is_shared_with_the_commands_and_lets_only_known_findings_pass(pytester, suite):
    pytester.makepyprojecttoml('[tool.compilecheck]\nbaseline = "known.json"')
    known = pytester.path / "known.json"
    assert suite(SUITE, "--compilecheck", "--compilecheck-update-baseline", "-n", "2").status == 0
    assert [entry["rule"] for entry in json.loads(known.read_text())["entries"]] == [
        "lock",
        "data-dependent",
        "side-effect",
    ]
    assert command("trace", "kernels.py:noisy", "-i", "f32[3]", "--backend", "eager").returncode == 0

    kernels = pytester.path / "kernels.py"
    fixed = kernels.read_text().replace("if x.sum() > 0:", "if True:")
    kernels.write_text("# moved\n\n" + fixed)
    run = suite(SUITE + "def test_new(): compiled(trailing)(torch.ones(3))", "--compilecheck", "-k", "not locked")
    assert list(run.failures) == ["test_new"]
    assert [entry["function"] for entry in run.report["baseline"]["stale"]] == ["looped"]
    assert "no longer occurs: data-dependent in `looped`" in run.summary


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--compilecheck-baseline=none.json"], "--compilecheck-update-baseline writes one"),
        (["--compilecheck-update-baseline"], "needs --compilecheck-baseline FILE"),
        (["--compilecheck", "--compilecheck-format=sariff"], "Did you mean `sarif`?"),
        (["-o", "compilecheck=perhaps"], "perhaps"),
    ],
)
def test_a_wrong_option_is_a_usage_error(suite, arguments, complaint):
    run = suite("def test_it(): pass", *arguments)
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert complaint in run.text
    assert "Traceback" not in run.text
