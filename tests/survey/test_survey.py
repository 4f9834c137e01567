import json
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from compilecheck.model.recorded import MANIFEST, MOST_CALLS

from ..support import run, run_here, trace

EVERY_KIND = """
for rows in range(2, 40):
    widgets.double(torch.randn(rows, 8))
widgets.careless(x)
widgets.noisy(x)
widgets.Layer()(x).sum().backward()
torch.ops.widgets.bump(x.clone())
torch.ops.widgets.version()
widgets.negate(x)
widgets.with_handle(x, ctypes.c_float(2))
print("its own output")
"""


def rows(report):
    """For each kernel: whether it compiles, whether it does with adapt, and its faults that are no graph breaks."""
    return {
        result["target"].partition(":")[2]: (
            result["kernel"]["compiles"],
            (result["kernel"]["with_adapt"] or {}).get("status"),
            sorted({found["rule"] for found in result["findings"] if found["op"] and found["severity"] == "error"}),
        )
        for result in report["results"]
    }


def problems(report):
    return {result["target"]: result["problem"]["message"] for result in report["results"] if result["problem"]}


def test_each_kind_of_kernel_is_checked_and_its_calls_serve_the_other_commands(survey):
    done, report = survey(EVERY_KIND, "--record", "calls")
    assert (done.returncode, problems(report)) == (1, {}), done.stderr
    assert rows(report) == {
        "Scale": ("fail", "pass", []),
        "bump": ("pass", None, ["undeclared-mutation"]),
        "careless": ("fail", "pass", ["assumes-contiguous"]),
        "double": ("fail", "pass", []),
        "negate": ("pass", None, []),
        "noisy": ("fail", "pass", []),
        "with_handle": ("fail", "pass", []),
    }
    assert report["not_called"] == [
        f"widgets:{name}" for name in ("by_mode", "by_process", "fragile", "own_dropout", "unused")
    ]
    assert "its own output" in done.stderr
    assert "[7/7] checked" in done.stderr
    headers = [json.loads(zipfile.ZipFile(file).read("call.json")) for file in Path("calls").glob("*.call")]
    assert 1 < sum(header["function"] == "widgets:double" for header in headers) <= MOST_CALLS

    (layer,) = trace("widgets:Layer", "--from", "calls", "--adapt", "widgets", "--backend", "aot_eager").values()
    assert (layer["outcome"], layer["backends"]["aot_eager"]["backward"]) == ("pass", True)
    refused = run_here("trace", "widgets:unused", "--from", "calls")
    assert (refused.returncode, "no call of `widgets:unused` was recorded" in refused.stderr) == (2, True)
    fixed = run("fix", "widgets:double", "--from", "calls", "--backend", "aot_eager", "--write")
    assert fixed.returncode == 0, fixed.stdout + fixed.stderr


@pytest.mark.slow
def test_a_baseline_guards_a_package_and_each_format_has_the_table(survey):
    done, _ = survey("widgets.careless(x)", "--record", "calls", "--quick", "--baseline", "b.json", "--update-baseline")
    assert done.returncode == 0, done.stderr
    kept = ("survey", "widgets", "--from", "calls", "--backend", "aot_eager", "--baseline", "b.json")
    assert run(*kept, "--quick").returncode == 0
    table = run(*kept, "--format", "markdown")
    assert table.returncode == 1
    assert "| `careless` | no" in table.stdout
    assert "assumes-contiguous" in table.stdout


def test_a_fault_is_found_whichever_test_comes_first(survey):
    script = """
for rows in (0, 2, 3, 4, 1000):
    widgets.switching(torch.randn(rows, 8))
widgets.switching(x[:0], "fast"), widgets.switching(x, "fast")
"""
    done, report = survey(script, "--backend", "eager")
    assert {name: faults for name, (_, _, faults) in rows(report).items()} == {
        "by_mode": ["assumes-contiguous"],
        "careless": ["assumes-contiguous"],
    }, done.stderr + done.stdout


def test_what_a_survey_leaves_out_is_named(survey, write):
    for name in ("npu/__init__", "npu/rope", "tpu"):
        write(f"widgets/{name}.py", "import absent_sdk")
    script = "[widgets.Scale.apply(x, float(gain)) for gain in range(9)]; widgets.own_dropout(x)"
    _, report = survey(script, "--quick")
    assert ([gap["what"] for gap in report["survey"]["not_checked"]], problems(report)) == (
        ["which kernels are in `widgets.npu` and `widgets.tpu`", "further calls of `Scale`"], {},
    )  # fmt: skip
    assert "its backward" in [gap["what"] for gap in report["results"][0]["not_checked"]]


def test_child_processes_and_a_failing_command_give_one_report(survey, write):
    write(
        "test_all.py",
        """
        import os, subprocess, sys, torch, widgets

        def test_passes():
            widgets.negate(torch.ones(3))

        def test_fails():
            subprocess.run([sys.executable, "-c", "import torch, widgets; widgets.double(torch.ones(3))"], check=True)
            assert False
        """,
    )
    done, report = survey("pass", "--quick", command=("-m", "pytest", "-n", "1", "test_all.py"))
    assert (done.returncode, report["survey"]["command_status"]) == (2, 1)
    assert (sorted(rows(report)), problems(report)) == (["double", "negate"], {})


def test_a_crash_or_a_result_that_does_not_repeat_loses_no_other_result(survey):
    script = "widgets.fragile(x); widgets.by_process(x); widgets.negate(x); os.abort()"
    done, report = survey(script, "--quick", env={**os.environ, "FRAGILE": "crash"})
    found = problems(report)
    assert (done.returncode, rows(report)["negate"][0], sorted(found)) == (
        2, "pass", ["widgets:by_process", "widgets:fragile"],
    ), done.stderr + done.stdout  # fmt: skip
    assert "another result than the recorded one" in found["widgets:by_process"]
    assert "SIGABRT" in found["widgets:fragile"]
    assert "SIGABRT" in report["survey"]["problem"]["message"]


def test_a_call_that_is_too_large_is_listed_with_the_reason(survey):
    done, report = survey("widgets.double(torch.ones(2**16)); widgets.negate(x)", "--quick", "--max-disk", "1M")
    assert (done.returncode, rows(report)["negate"][0]) == (2, "pass")
    assert "too large for --max-disk" in problems(report)["widgets:double"]


def test_a_survey_that_saw_no_kernel_is_no_pass(survey):
    done, report = survey("x + 1")
    assert (done.returncode, report["survey"]["problem"]["message"]) == (2, "no kernel of `widgets` was called")


def test_an_interrupted_run_keeps_its_calls_and_the_folders_other_files(survey, write):
    write("calls/notes.txt", "mine")
    script = "import time, torch, widgets; widgets.negate(torch.ones(2)); print('ready', flush=True); time.sleep(600)"
    command = [sys.executable, "-m", "compilecheck", "survey", "widgets", "--record", "calls", "--"]
    with subprocess.Popen([*command, sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as process:
        assert any(line == "ready\n" for line in process.stderr)
        process.send_signal(signal.SIGTERM)
        process.communicate()
    assert (process.returncode, Path("calls/notes.txt").read_text()) == (2, "mine")
    (call,) = Path("calls").glob("*.call")
    assert json.loads(zipfile.ZipFile(call).read("call.json"))["function"] == "widgets:negate"
    call.write_bytes(call.read_bytes()[:-30])
    torn = run_here("survey", "widgets", "--from", "calls")
    assert (torn.returncode, "is damaged or cut short" in torn.stderr) == (2, True)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (None, "did not write it"),
        ('{"format": 2, "more": 1}', "has format 2, and this release reads format 1"),
        ('{"format": 1, "pack', "is damaged or cut short"),
        ('\ufeff{"format": 1, "package": "other"}\r\n', "holds the calls of `other`"),
    ],
)
def test_a_foreign_or_newer_folder_is_refused(write, manifest, message):
    write(f"calls/{MANIFEST if manifest else 'other.txt'}", manifest or "")
    done = run_here("survey", "widgets", "--from", "calls")
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize("target", ["widgets", "."])
def test_trace_of_a_package_points_to_survey(survey, target):
    done = run_here("trace", target)
    assert (done.returncode, "compilecheck survey" in done.stderr + done.stdout) == (2, True)
