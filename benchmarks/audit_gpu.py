"""What the audit adds to a `trace` of one fla layer on a GPU. Prints reports/audit-gpu.md."""

import functools
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
from measuring import COMMAND, seconds, typical_pair

LAYER = """\
import gc
import torch
from fla.layers import GatedLinearAttention
from triton.runtime.autotuner import Autotuner

for tuner in gc.get_objects():
    if issubclass(type(tuner), Autotuner):
        del tuner.configs[1:]
layer = GatedLinearAttention(hidden_size=128, expand_k=1.0, num_heads=2).to("cuda", torch.bfloat16)
"""
TRACE = [COMMAND, "trace", "model.py:layer", "-i", "bf16[2,128,128]@cuda:grad"]


def main() -> None:
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "flash-linear-attention"))
    print("# The audit on a GPU\n")
    print(f"`python benchmarks/audit_gpu.py` prints this page. {torch.cuda.get_device_name()}; {versions}.\n")
    print("The target is one `GatedLinearAttention` layer in bf16. Each Triton kernel keeps its first autotune")
    print("configuration. The two commands run at the same time.\n")
    print("| Triton's cache | `trace --quick` | `trace` | Added | Target |\n|---|---|---|---|---|")
    quick, full = (
        functools.partial(seconds, [["env", f"TRITON_CACHE_DIR={Path(cache).absolute()}", *TRACE, *options]], status=1)
        for cache, options in (("quick", ["--quick"]), ("full", []))
    )
    for name, rounds in (("Empty", 1), ("Warm; the median of 3", 3)):
        without, audited = typical_pair(quick, full, rounds)
        print(f"| {name} | {without:.1f} s | {audited:.1f} s | {audited / without - 1:.0%} | 50% |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("model.py").write_text(LAYER)
        main()
