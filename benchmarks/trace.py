"""`compilecheck trace` side by side with what it replaces. Prints reports/benchmarks.md."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import COMMAND, Command, heading, own_peak_megabytes, seconds, side_by_side

TRANSFORMER = Path(__file__).resolve().with_name("transformer.py")
TARGETS = 20

SMALL = """\
import torch
def fn(x):
    return (x.sin() * {gain}).relu() + 1
def example_inputs():
    return (torch.randn(64, 64),)
"""
PLAIN_SCRIPT = """\
import importlib, sys, torch
name, function, *backends = sys.argv[1:]
module = importlib.import_module(name)
for backend in backends:
    torch.compile(getattr(module, function), backend=backend, fullgraph=True)(*module.example_inputs())
"""


def plain(name: str, function: str, *backends: str) -> Command:
    return [sys.executable, "plain.py", name, function, *backends]


def row(what: str, ours: float, theirs: float, target: float) -> None:
    print(f"| {what} | {ours:.2f} s | {theirs:.2f} s | {ours / theirs:.2f} | {target} |", flush=True)


def start_up_and_throughput() -> None:
    print("| Measure | compilecheck | Baseline | Ratio | Target |\n|---|---|---|---|---|")
    helps = [[COMMAND, "--help"]], [[sys.executable, "-c", "import typer, rich.console"]]
    row("`--help`, against importing typer and rich", *side_by_side(*helps, rounds=21), 2)

    one = [[COMMAND, "trace", "small0:fn"]], [plain("small0", "fn", "eager", "aot_eager", "inductor")]
    side_by_side(*one, rounds=1)  # warms both sides' caches
    row("A small function under three backends, against a script with warm caches", *side_by_side(*one, 7), 1.25)

    names = [f"small{index}" for index in range(TARGETS)]
    together = [COMMAND, "trace", *(f"{name}:fn" for name in names), "--backend", "aot_eager"]
    apart = [plain(name, "fn", "aot_eager") for name in names]
    row(f"{TARGETS} targets under `aot_eager`, against {TARGETS} scripts", *side_by_side([together], apart, 1), 0.35)
    print(f"\nThe command's own process peaks at {own_peak_megabytes(together):.0f} MB (target: under 100 MB).")


def depth() -> None:
    print("\n## Depth\n")
    print("A transformer calls one ctypes kernel in every layer. `trace` is given it as it is, and finds the breaks.")
    print("The baseline is torch's own `fullgraph=True` compile under `eager`, with the kernel wrapped in an op.\n")
    print("| Layers | compilecheck | Baseline | Findings |\n|---|---|---|---|")
    times = []
    for layers in (12, 120):
        os.environ["LAYERS"] = str(layers)
        ours = [COMMAND, "trace", "transformer:raw"]
        times.append(side_by_side([ours], [plain("transformer", "wrapped", "eager")], rounds=3, status=1))
        report = subprocess.run(ours, capture_output=True, text=True).stdout
        count = report.partition(" runs ")[2].partition("\n")[0]
        print(f"| {layers} | {times[-1][0]:.1f} s | {times[-1][1]:.1f} s | {report.count('error[')}, run {count} |")
    ours, theirs = (deep / shallow for shallow, deep in zip(*times, strict=True))
    print(f"\nFrom 12 to 120 layers, time grows {ours:.2f}x for compilecheck and {theirs:.2f}x for torch.")


def width() -> None:
    print("\n## Many breaks\n\nA function has one ctypes launch on each of its lines. Target: at most 10x the time.\n")
    print("| Lines that break | `trace` |\n|---|---|")
    for sites in (10, 100):
        launches = "    ctypes.memmove(y.data_ptr(), x.data_ptr(), 4)\n    x = x + y\n" * sites
        Path("wide.py").write_text(f"import ctypes\ndef fn(x):\n    y = x.sin()\n{launches}    return x\n")
        print(
            f"| {sites} | {seconds([[COMMAND, 'trace', 'wide.py:fn', '-i', 'f32[8]']], status=1):.1f} s |", flush=True
        )


def main() -> None:
    heading("Benchmarks")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "transformer.py").write_text(TRANSFORMER.read_text())
        os.chdir(folder)
        Path("plain.py").write_text(PLAIN_SCRIPT)
        for index in range(TARGETS):
            Path(f"small{index}.py").write_text(SMALL.format(gain=index + 2))
        start_up_and_throughput()
        depth()
        width()


if __name__ == "__main__":
    main()
