"""What recording costs, and `survey` beside separate `trace` commands. Prints reports/survey.md."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import COMMAND, heading, seconds

KERNELS, ROUNDS, CALLS = 20, 3, 300
LAUNCH = """
def launch{number}(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return out
"""
RAW = LAUNCH.replace("launch", "kernel")
OP = f"""{LAUNCH}
kernel{{number}} = torch.library.custom_op("ops::kernel{{number}}", launch{{number}}, mutates_args=())
kernel{{number}}.register_fake(lambda x: x.new_empty(x.shape))
"""
SUITE = f"""
import importlib, json, resource, sys, time, torch
package, calls = importlib.import_module(sys.argv[1]), int(sys.argv[2])
kernels = [getattr(package, f"kernel{{number}}") for number in range({KERNELS})]

def test_all(rows):
    for kernel in kernels:
        x = torch.randn(rows, 64)
        torch.testing.assert_close(kernel(x), x)

for rows in (2, 3):
    test_all(rows)
times = []
for call in range(calls):
    began = time.perf_counter()
    test_all(4 + call % 60)
    times.append(time.perf_counter() - began)
figures = sorted(times)[calls // 10] / {KERNELS}, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
json.dump(figures, open("figures.json", "w"))
"""
UNDER_PYTEST = f"""
import importlib, json, os, time, pytest, torch
package = importlib.import_module(os.environ["PACKAGE"])
starts = []

@pytest.mark.parametrize("number", range({KERNELS}))
@pytest.mark.parametrize("rows", range(2, 102))
def test_kernel(rows, number):
    starts.append(time.perf_counter())
    x = torch.randn(2 + rows % 60, 64)
    torch.testing.assert_close(getattr(package, f"kernel{{number}}")(x), x)

def teardown_module():
    rounds = sorted(end - start for start, end in zip(starts[::{KERNELS}], starts[{KERNELS}::{KERNELS}]))
    json.dump([rounds[len(rounds) // 10] / {KERNELS}, 0], open("figures.json", "w"))
"""
RECORD = """
import sys, tempfile
from pathlib import Path
from compilecheck.commands.survey_recording import record
from compilecheck.model.recorded import RecordingPlan
from compilecheck.model.request import CompileOptions, Limits
from compilecheck.settings.calls_folder import CallsFolder
package, place, *command = sys.argv[1:]
folder = CallsFolder.for_recording(Path(place).absolute(), package)
plan = RecordingPlan(package, str(folder.path), folder.new_run(), 2**31, CompileOptions(), (), 600)
record(command, plan, Path(tempfile.mkdtemp(dir=".")), Limits())
folder.tidy(plan.run)
"""
"""This is the first half of `survey --record`, without the checks."""


def suite(package: str, calls: int, *, is_recorded: bool, with_pytest: bool = False) -> tuple[float, int]:
    """Return the seconds of the fastest tests, and the suite's peak kilobytes."""
    recorder = [sys.executable, "-c", RECORD, package, f"{package}-calls"] * is_recorded
    program = ["-m", "pytest", "-q", "test_kernels.py"] if with_pytest else ["suite.py", package, str(calls)]
    variables = {**os.environ, "PACKAGE": package}
    subprocess.run([*recorder, sys.executable, *program], check=True, env=variables, stdout=subprocess.DEVNULL)
    return tuple(json.loads(Path("figures.json").read_text()))


def recording() -> None:
    print(
        f"## Recording\n\nA suite tests {KERNELS} tiny kernels in turn. Each test makes an input, calls the kernel and"
    )
    print("compares the result. Tests are timed once the calls are kept.\n")
    print("| Kernels | Run by | A test | While recording | Added | Target |\n|---|---|---|---|---|---|")
    for package, name in (("raw", "Plain functions"), ("ops", "Custom ops")):
        for runner, with_pytest in (("pytest", True), ("A bare loop", False)):
            run = functools.partial(suite, package, CALLS, with_pytest=with_pytest)
            pairs = [[run(is_recorded=on)[0] for on in (False, True)] for _ in range(ROUNDS)]
            plain, recorded = (1e6 * min(column) for column in zip(*pairs, strict=True))
            print(f"| {name} | {runner} | {plain:.0f} us | {recorded:.0f} us | {recorded / plain - 1:.1%} | 10% |")
    print("\n| Calls | Peak memory | While recording | Disk |\n|---|---|---|---|")
    for calls in (CALLS, 10 * CALLS):
        plain, recorded = (suite("raw", calls, is_recorded=on)[1] for on in (False, True))
        disk = sum(file.stat().st_size for file in Path("raw-calls").glob("*.call"))
        print(f"| {calls * KERNELS:,} | {plain / 1000:.0f} MB | {recorded / 1000:.0f} MB | {disk / 1000:.0f} kB |")


def checking() -> None:
    print(f"\n## Checking\n\n`survey --from` checks {KERNELS} kernels, and so do as many `trace --from` commands,")
    print("under all three backends and with warm caches. Where a kernel has a graph break, `survey` also")
    print("compiles it with `adapt`, which the `trace` commands do not.\n")
    print("| Kernels | `survey` | `trace` | Ratio | Target |\n|---|---|---|---|---|")
    for package, name, status in (("ops", "Custom ops", 0), ("raw", "Plain functions", 1)):
        calls = ("--from", f"{package}-calls")
        apart = [[COMMAND, "trace", f"{package}:kernel{number}", *calls] for number in range(KERNELS)]
        theirs, ours = seconds(apart, status), seconds([[COMMAND, "survey", package, *calls]], status)
        print(f"| {name} | {ours:.0f} s | {theirs:.0f} s | {ours / theirs:.2f} | 0.15 |", flush=True)


def main() -> None:
    heading("The cost of a survey", "Plain and recorded runs take turns, and the fastest of three counts.")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("suite.py").write_text(SUITE)
        Path("test_kernels.py").write_text(UNDER_PYTEST)
        for package, kernel in (("raw", RAW), ("ops", OP)):
            kernels = "".join(kernel.format(number=number) for number in range(KERNELS))
            Path(f"{package}.py").write_text(f"import ctypes\nimport torch\n{kernels}")
        recording()
        checking()


if __name__ == "__main__":
    main()
