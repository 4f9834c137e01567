"""Options and outputs that people know from other tools, and `trace --export`."""

import json
from pathlib import Path

import pytest
import torch

import compilecheck
from compilecheck.render import github
from compilecheck.settings.config import Config

from ..support import run_here, trace

NOISY = """
    import torch

    def fn(x):
        print("50%", "seen")
        return x + x.sum().item() if x.sum() > 0 else x

    def example_inputs():
        return (torch.ones(2),)
"""
QUICKLY = ("--backend", "eager", "--quick")


def test_annotations_keep_the_users_text_as_text(write, monkeypatch):
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    write("a,b%/noisy.py", NOISY)
    lines = run_here("trace", "a,b%/noisy.py:fn", *QUICKLY, "--format", "github").stdout.splitlines()
    assert lines[0].startswith("::error title=compilecheck (side-effect),file=a%2Cb%25/noisy.py,line=4")
    assert [line.split()[0] for line in lines] == ["::error", "::error", "::notice"]


def test_select_and_statistics(write):
    write("noisy.py", NOISY)
    counts = run_here("trace", "noisy.py:fn", *QUICKLY, "--statistics", "--format", "json", "--select", "Breaks")
    assert [(row["rule"], row["count"]) for row in json.loads(counts.stdout)] == [
        ("side-effect", 1),
        ("data-dependent", 1),
    ]
    one = run_here("trace", "noisy.py:fn", *QUICKLY, "--statistics", "--select", "ctypes,data-dependent")
    assert (one.returncode, one.stdout.splitlines()[0].split()[:2]) == (1, ["1", "data-dependent"])
    assert "side-effect" not in one.stdout
    assert "Did you mean `ctypes`?" in run_here("trace", "noisy.py:fn", "--select", "ctype").stderr


def test_the_narrower_of_select_and_ignore_wins():
    settings = Config(Path(), select=("ctypes", "correctness"), ignore=("breaks", "wrong-result"))
    assert {"ctypes", "fake-mismatch"}.isdisjoint(settings.policy().ignored)
    assert {"lock", "wrong-result"} <= settings.policy().ignored
    assert "ctypes" in settings.policy(ignore=["breaks"]).ignored
    assert "lock" not in settings.policy(ignore=["all"], select=["breaks"]).ignored
    assert "lock" in settings.policy(ignore=["lock"], select=["lock"]).ignored


def test_a_report_in_a_file_leaves_a_summary_and_has_the_targets_prints_once(write):
    write("noisy.py", NOISY)
    done = run_here("trace", "noisy.py:fn", *QUICKLY, "-o", "report.txt")
    assert (done.stdout, done.stderr) == ("", "1 failed: 2 errors. The report is in report.txt.\n")
    assert Path("report.txt").read_text().count("50% seen") == 1


def test_check_prints_once_and_its_report_shows_in_a_notebook(load, capsys):
    report = compilecheck.check(load(NOISY).fn, (torch.ones(2),), backends=["eager"])
    assert capsys.readouterr().out == "50% seen\n"
    assert "x.sum() &gt; 0" in report._repr_html_()
    assert "<style" not in report._repr_html_()
    assert report.to_html().startswith("<!doctype html>")
    assert "side-effect" in report.to_markdown()


def test_bench_from_python_says_where_the_time_goes():
    x = torch.randn(256, 256)
    report = compilecheck.bench(lambda x: x @ x, (x,), backends=["eager"], seconds=0.05)
    assert (report.passed, list(report.result.bench.timings)) == (True, ["uncompiled", "eager"])
    assert next(iter(report.result.bench.shares)) == "aten::matmul"
    assert "in `aten::matmul`" in report.to_text(verbose=True)


def test_fix_from_python(load):
    module = load("import torch\ndef fn(x):\n    print(x)\n    return x + 1\n")
    report = compilecheck.fix(module.fn, (torch.ones(2),), backends=["eager"])
    assert (report.result.fix.complete, "is_compiling" in report.result.fix.diff) == (True, True)
    annotations = github.render(report, Path())
    assert ("%0A+    if not torch.compiler.is_compiling():" in annotations, "need a graph" in annotations) == (
        True,
        False,
    )
    with pytest.raises(compilecheck.UsageError, match="edits files"):
        compilecheck.fix(lambda x: x)


def test_export_is_saved_loaded_and_compared(write):
    write(
        "served.py",
        """
        import os, torch

        @torch.library.custom_op("served::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        twice.register_fake(lambda x: torch.empty_like(x))
        net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout())
        PROCESS = os.getpid()

        def sound(x):
            return twice(x.mul_(2))

        def an_object(x):
            return torch.distributions.Normal(x, 1.0, validate_args=False)

        def by_process(x):
            return x * (PROCESS % 1000 + 1)

        class Counting(torch.nn.Module):
            calls = 0

            def forward(self, x):
                self.calls += 1
                return x * self.calls

        class Forgetful(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("calls", torch.zeros(()))

            def forward(self, x):
                if not torch.compiler.is_compiling():
                    self.calls += 1
                return x * 2 + self.calls * 0

        def example_inputs():
            return (torch.randn(4, 3) / 64,)
        """,
    )
    names = ("net", "sound", "an_object", "by_process", "Counting", "Forgetful")
    results = trace(*(f"served.py:{name}" for name in names), *QUICKLY, "--export")
    found = [
        (got["backends"]["export"]["status"], [seen["rule"] for seen in got["findings"] if seen["backend"] == "export"])
        for got in results.values()
    ]
    assert found == [("pass", []), ("pass", []), ("fail", ["backend-failure"]), *[("fail", ["wrong-result"])] * 3]


def test_the_path_to_an_export_failure_has_only_the_targets_own_frames(write):
    write("m.py", "def fn(x):\n    return x + x.data_ptr() % 1")
    (result,) = trace("m.py:fn", "-i", "f32[4]", "--backend", "eager", "--quick", "--export").values()
    (failure,) = (finding for finding in result["findings"] if finding["backend"] == "export")
    assert {place["file"] for place in (failure["location"], *failure["call_path"])} == {"m.py"}
