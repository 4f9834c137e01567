"""Which kernel library compiles with this interpreter's torch. Rewrites that column of reports/compatibility.md.

The other columns are kept in reports/compatibility.json, since no one machine has every device.
"""

import json
import os
import platform
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import torch
from measuring import processor
from packaging.version import Version

ROOT = Path(__file__).resolve().parent.parent
KERNELS, PAGE = ROOT / "benchmarks/kernels", ROOT / "reports/compatibility.md"
ON_GPU = torch.cuda.is_available()
UNCOMPILED = "import common, torch, {0} as m; (x,) = common.example_inputs(); y = m.{1}(x)"
IS_RIGHT = "; torch.testing.assert_close(y, (2 * x.sin()).relu())"
HEADING = """# Compatibility

Whether a small kernel from each library compiles with `fullgraph=True` under `eager`, `aot_eager` and `inductor`. Where
it does not, the cell has the [rules](../docs/rules/README.md) that `trace` reports, and what `fix` then does. The
[kernels](../benchmarks/kernels) are built at import unless the row says otherwise, and launched from plain Python.
Other kernels from the same library may meet other causes.

`make compatibility` rebuilds the CPU columns. `python benchmarks/compatibility.py` rebuilds the one for the interpreter
and the machine that run it, such as the GPU's."""
CAVEATS = """Without a GPU, Triton and NineToothed run in Triton's interpreter, which torch cannot capture;
`needs-gpu` there says nothing against the library, and a fix there hides the interpreter in an op.
No AMD GPU was used: FlyDSL compiles for real, and launches into a stand-in for the HIP runtime that computes nothing.\
"""


@dataclass(frozen=True)
class Row:
    name: str
    file: str
    package: str | None = None
    """As it is imported."""
    function: str = "fn"
    needs_gpu: bool = False


ROWS = (
    Row("FlyDSL", "with_flydsl", "flydsl"),
    Row("NineToothed", "with_ninetoothed", "ninetoothed"),
    Row("NineToothed, built in the call", "with_ninetoothed", "ninetoothed", "lazy"),
    Row("Triton", "with_triton", "triton"),
    Row("numba", "with_numba_cuda" if ON_GPU else "with_numba", "numba"),
    Row("cffi", "with_cffi", "cffi"),
    Row("ctypes", "with_ctypes"),
    Row("pybind", "with_pybind"),
    Row("CuPy", "with_cupy", "cupy", needs_gpu=True),
    Row("CuTe DSL", "with_cute", "cutlass", needs_gpu=True),
    Row("TileLang", "with_tilelang", "tilelang"),
)


def cell(row: Row) -> str:
    if row.needs_gpu and not ON_GPU:
        return "Not run: it needs an NVIDIA GPU"
    if row.package == "flydsl" and ON_GPU:
        return "Not run: it needs an AMD GPU"
    if row.package and not find_spec(row.package):
        return "Not run: it was not installed"
    with tempfile.TemporaryDirectory() as folder:
        variables = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        variables |= {} if ON_GPU else {"TRITON_INTERPRET": "1"}
        if row.package == "flydsl":
            variables |= stand_in_for_hip(Path(folder))
        return outcome(row, variables)


def stand_in_for_hip(folder: Path) -> dict[str, str]:
    sys.path.append(str(ROOT))
    from tests import hip

    return hip.with_stand_in(folder)


def outcome(row: Row, variables: dict[str, str]) -> str:
    def python(*arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([sys.executable, *arguments], cwd=KERNELS, env=variables, capture_output=True, text=True)

    def result(command: str) -> dict:
        target = f"{row.file}.py:{row.function}", "--inputs", "common:example_inputs"
        (found,) = json.loads(python("-m", "compilecheck", command, *target, "--format", "json").stdout)["results"]
        print(row.name, command, json.dumps(found, indent=1) if "-v" in sys.argv else found["outcome"], file=sys.stderr)
        return found

    plain = python("-c", UNCOMPILED.format(row.file, row.function) + IS_RIGHT * (row.package != "flydsl"))
    if plain.returncode:
        print(row.name, plain.stderr, file=sys.stderr)
        return f"Not run: even uncompiled, it ends in {plain.stderr.splitlines()[-1].partition(':')[0]}"
    traced = result("trace")
    if traced["problem"]:
        return f"Could not be checked: {traced['outcome']}"
    if traced["outcome"] == "pass":
        return "**Compiles as it is**"
    made = result("fix")["fix"]
    if made and made["complete"]:
        return f"{errors(traced['findings'])}; **`fix` fixes it**"
    left = f"`fix` leaves {errors(made['remaining'])}" if made and made["diff"] else "`fix` has no change"
    return f"{errors(traced['findings'])}; {left}"


def errors(findings: list[dict]) -> str:
    return ", ".join(dict.fromkeys(one["rule"] for one in findings if one["severity"] == "error"))


def column() -> dict:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        cells = dict(zip((row.name for row in ROWS), pool.map(cell, ROWS), strict=True))
    owners = {**metadata.packages_distributions(), "cutlass": ["nvidia-cutlass-dsl"]}  # which a .pth file brings in
    ran = (row.package for row in ROWS if row.package in owners and not cells[row.name].startswith("Not run"))
    names = dict.fromkeys(min(owners[package], key=len) for package in ran)
    versions = [
        f"Python {platform.python_version()}",
        *(f"{name} {metadata.version(name)}" for name in ("torch", *names)),
    ]
    hardware = torch.cuda.get_device_name() if ON_GPU else processor()
    return {
        "on_gpu": ON_GPU,
        "torch": Version(torch.__version__).base_version,
        "setting": f"{hardware}; {', '.join(versions)}",
        "cells": cells,
    }


def page(columns: dict[str, dict]) -> str:
    table = [f"| Library | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|"]
    table += (
        f"| {row.name} | {' | '.join(one['cells'].get(row.name, 'Not run') for one in columns.values())} |"
        for row in ROWS
    )
    settings = [
        "| Column | Hardware and versions |",
        "|---|---|",
        *(f"| {name} | {one['setting']} |" for name, one in columns.items()),
    ]
    return "\n\n".join((HEADING, "\n".join(table), CAVEATS, "\n".join(settings))) + "\n"


def main() -> None:
    new, store = column(), PAGE.with_suffix(".json")
    columns = json.loads(store.read_text()) if store.exists() else {}
    columns[f"torch {new['torch'].rpartition('.')[0]}, {'GPU' if ON_GPU else 'CPU'}"] = new
    columns = dict(sorted(columns.items(), key=lambda pair: (pair[1]["on_gpu"], Version(pair[1]["torch"]))))
    store.write_text(json.dumps(columns, indent=2) + "\n")
    PAGE.write_text(page(columns))


if __name__ == "__main__":
    main()
