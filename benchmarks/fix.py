"""How long the README's loop takes. Prints Markdown."""

import os
import shutil
import statistics
import tempfile
from pathlib import Path
from unittest import mock

from measuring import COMMAND, heading, seconds

EXAMPLE = Path(__file__).parent.parent / "examples/softplus.py"
STEPS = {"`trace` fails": (["trace"], 1), "`fix --write`": (["fix", "--write"], 0), "`trace` passes": (["trace"], 0)}
ROUNDS = 3


def loop() -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        target = f"{shutil.copy(EXAMPLE, folder)}:fn"
        return [seconds([[COMMAND, *words, target]], status) for words, status in STEPS.values()]


def main() -> None:
    heading("The loop", "Whole processes are timed, on `examples/softplus.py`.")
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, TMPDIR=empty, COMPILECHECK_CACHE_DIR=empty),
    ):
        first = loop()
    later = [statistics.median(column) for column in zip(*(loop() for _ in range(ROUNDS)), strict=True)]
    print(f"| Caches of compiled C++ | {' | '.join(STEPS)} | Together | Target |\n{'|---' * (len(STEPS) + 3)}|")
    for name, times in ((f"Warm; the median of {ROUNDS}", later), ("Empty, as on a new machine", first)):
        print(f"| {name} | {' | '.join(f'{one:.0f} s' for one in (*times, sum(times)))} | 60 s |")


if __name__ == "__main__":
    main()
