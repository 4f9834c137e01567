"""What watching costs a program, and what the unused plugin costs pytest. Prints reports/watching.md."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from measuring import COMMAND, heading, typical_pair

ROUNDS = 11
STEADY_ROUNDS = 1000
PLUGIN_ROUNDS = 61
COPIES = 5
"""Equal models differ by a few percent, with where their tensors happen to lie."""


def compiled_model(breaks: bool, backend: str):
    import torch

    class Block(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norm, self.mix = torch.nn.LayerNorm(64), torch.nn.Linear(64, 64)

        def forward(self, x):
            y = self.mix(self.norm(x)).relu()
            if breaks:
                torch._dynamo.graph_break()
            return x + y

    # Its own code, so that two models in one process share no graphs.
    Block.forward.__code__ = Block.forward.__code__.replace()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    blocks, x = [Block() for _ in range(12)], torch.randn(32, 64)

    def model(x):
        for block in blocks:
            x = block(x)
        return x

    model.__code__ = model.__code__.replace()
    fn = torch.compile(model, backend=backend)
    return lambda: fn(x)


def first_call(breaks: bool, backend: str) -> float:
    """With the import of Dynamo, during which the watcher is loaded."""
    import torch  # noqa: F401

    began = time.perf_counter()
    compiled_model(breaks, backend)()
    return time.perf_counter() - began


def steady_state(breaks: bool, backend: str) -> list[float]:
    """Both in one process and in turns, since two processes differ by more than the target."""
    from compilecheck.probes.watch.recording import Recording

    models = [compiled_model(breaks, backend) for _ in range(2 * COPIES)]
    recording = Recording(os.getcwd())
    for plain, watched in zip(models[::2], models[1::2], strict=True):
        recording.end()
        plain()
        recording.begin(lambda event: None)
        watched()
    fastest = [float("inf")] * len(models)
    for _ in range(STEADY_ROUNDS):
        for number, model in enumerate(models):
            began = time.perf_counter()
            model()
            fastest[number] = min(fastest[number], (time.perf_counter() - began) * 1e6)
    return [statistics.median(fastest[::2]), statistics.median(fastest[1::2])]


def in_new_process(*arguments: object, launcher: tuple[str, ...] = (sys.executable,)):
    done = subprocess.run([*launcher, __file__, json.dumps(arguments)], capture_output=True, text=True)
    if not done.stdout:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def plugin_milliseconds() -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_nothing.py").write_text("def test_nothing(): pass")

        def seconds(*options: str) -> float:
            began = time.perf_counter()
            command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest", *options]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            return time.perf_counter() - began

        blocked, installed = typical_pair(partial(seconds, "-p", "no:compilecheck"), seconds, PLUGIN_ROUNDS)
    return 1000 * (installed - blocked)


def main() -> None:
    heading("The cost of watching", "Plain and watched processes run side by side, and the median pair is shown.")
    print("The model has 12 small blocks on one CPU thread, and inductor's caches are warm. Compiling is timed inside")
    print("the program, from before it imports Dynamo until the first call returns. Later calls are timed in one")
    print("process, on five copies of each model in turns, by their fastest call.\n")
    print("| Model | Backend | Measure | Plain | Watched | Added | Target |\n|---|---|---|---|---|---|---|")
    for breaks, backend in ((False, "eager"), (False, "inductor"), (True, "eager"), (True, "inductor")):
        case = f"| {'A break in each block' if breaks else 'No break'} | `{backend}`"
        compiling = partial(in_new_process, "first_call", breaks, backend)
        plain, watched = typical_pair(compiling, partial(compiling, launcher=(COMMAND, "run")), ROUNDS)
        print(f"{case} | compiling | {plain:.2f} s | {watched:.2f} s | {watched / plain - 1:.1%} | 10% |")
        plain, watched = in_new_process("steady_state", breaks, backend)
        print(
            f"{case} | a later call | {plain:.0f} us | {watched:.0f} us | {watched / plain - 1:.1%} | 2% |", flush=True
        )
    print(f"\nInstalled but unused, the plugin adds {plugin_milliseconds():.0f} ms to a pytest run (target: 20).")


if __name__ == "__main__":
    if sys.argv[1:]:
        name, *arguments = json.loads(sys.argv[1])
        print(json.dumps(globals()[name](*arguments)))
    else:
        main()
