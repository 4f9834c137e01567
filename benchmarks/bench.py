"""How close `bench` comes to the saving that it predicts. Prints reports/bench.md."""

import json
import subprocess
import sys
from pathlib import Path

from measuring import heading

CASES = {"into": "Out-parameter", "new": "New tensor", "wide": "14 arguments", "trained": "Forward and backward"}
METHOD = """On a machine with a GPU, `python benchmarks/bench.py` prints `bench-gpu.md`.

Each chain of [wrapper.md](wrapper.md) launches a tiny kernel 100 times. `bench` runs on it through
`torch.library.custom_op`, and predicts a saving: the amount of `dispatch-overhead`. It then runs on the same chain
through `compilecheck.custom_op`. Times are medians under inductor, in microseconds; the target is 30%."""


def bench(wrapper: str, case: str) -> dict:
    inputs = ["--inputs", "chains:with_gradients"] * (case == "trained")
    command = [sys.executable, "-m", "compilecheck", "bench", f"chains:{wrapper}_{case}", *inputs, "--format", "json"]
    done = subprocess.run([*command, "--no-cuda-graphs"], cwd=Path(__file__).parent, capture_output=True, check=True)
    return json.loads(done.stdout)["results"][0]


def main() -> None:
    heading("Predicted and real savings", METHOD)
    print("| Chain | On | Before | After | Saving | Predicted | Error |\n" + "|---" * 7 + "|")
    for case, label in CASES.items():
        theirs, ours = bench("theirs", case), bench("ours", case)
        assert not ours["findings"], ours["findings"]
        before, after = (1e6 * one["bench"]["timings"]["inductor"]["median"] for one in (theirs, ours))
        (predicted,) = (
            1e6 * one["cost"]["seconds"] for one in theirs["findings"] if one["rule"] == "dispatch-overhead"
        )
        figures = " | ".join(f"{figure:.0f}" for figure in (before, after, before - after, predicted))
        print(
            f"| {label} | {ours['bench']['device']} | {figures} | {predicted / (before - after) - 1:+.0%} |", flush=True
        )


if __name__ == "__main__":
    main()
