"""How long `fix` takes, on one kernel and on a whole model. Prints reports/fix.md."""

import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

from measuring import COMMAND, heading, seconds

EXAMPLE = Path(__file__).parent.parent / "examples/softplus.py"
STEPS = {"`trace` fails": (["trace"], 1), "`fix --write`": (["fix", "--write"], 0), "`trace` passes": (["trace"], 0)}
ROUNDS = 3
PLAIN = """
import torch
from whole_model import example_inputs, fn
for backend in ("eager", "aot_eager", "inductor"):
    torch.compiler.reset()
    torch.compile(fn, backend=backend, fullgraph=True)(*example_inputs()).backward()
"""


def loop() -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        target = f"{shutil.copy(EXAMPLE, folder)}:fn"
        return [seconds([[COMMAND, *words, target]], status) for words, status in STEPS.values()]


def whole_model() -> None:
    print("\n## A whole model\n\n`fix --write` on `benchmarks/whole_model.py` is held against one plain compile of the")
    print("result under the three backends. Each has an empty folder for inductor's caches.\n")
    print("| `fix --write` | A plain compile | Ratio | Target |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        target, times = f"{shutil.copy(Path(__file__).with_name('whole_model.py'), folder)}:fn", []
        for command in ([COMMAND, "fix", target, "--write"], [sys.executable, "-c", PLAIN]):
            with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=tempfile.mkdtemp(dir=folder), PYTHONPATH=folder):
                times.append(seconds([command]))
    print(f"| {times[0]:.0f} s | {times[1]:.0f} s | {times[0] / times[1]:.1f} | 2 |")


def main() -> None:
    heading("The time that `fix` takes", "Whole processes are timed, first on `examples/softplus.py`.")
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, TMPDIR=empty, COMPILECHECK_CACHE_DIR=empty),
    ):
        first = loop()
    later = [statistics.median(column) for column in zip(*(loop() for _ in range(ROUNDS)), strict=True)]
    print(f"| Caches of compiled C++ | {' | '.join(STEPS)} | Together | Target |\n{'|---' * (len(STEPS) + 3)}|")
    for name, times in ((f"Warm; the median of {ROUNDS}", later), ("Empty, as on a new machine", first)):
        print(f"| {name} | {' | '.join(f'{one:.0f} s' for one in (*times, sum(times)))} | 60 s |")
    whole_model()


if __name__ == "__main__":
    main()
