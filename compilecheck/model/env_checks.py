"""Describes the small, real runs that test an environment rather than a target."""

import enum
from dataclasses import dataclass


class Vendor(enum.Enum):
    CPU = "CPU"
    CUDA = "CUDA"
    ROCM = "ROCm"
    XPU = "XPU"


@dataclass(frozen=True)
class Gpu:
    name: str
    vendor: Vendor
    device: str = "cuda"
    capability: int | None = None
    """This is NVIDIA's compute capability as it appears in `sm_90`."""


class Step(enum.Enum):
    FIND_GPUS = "find-gpus"
    COMPILE = "compile"
    LAUNCH = "launch"
    IMPORT = "import"
    FAST_PATH = "fast-path"
    WARM_UP = "warm-up"


@dataclass(frozen=True)
class EnvCheck:
    """Describes one step, as it is handed to a worker."""

    step: Step
    subject: str = ""
    """Names the device to compile for or launch on, or the library to import."""
    modules: tuple[str, ...] = ()
    binaries: tuple[str, ...] = ()

    def __str__(self) -> str:
        return {
            Step.FIND_GPUS: "import torch",
            Step.COMPILE: f"inductor on {self.subject}",
            Step.LAUNCH: f"Triton on {self.subject}",
            Step.IMPORT: f"import {self.subject}",
            Step.WARM_UP: "a first compile that fills inductor's caches",
            Step.FAST_PATH: "custom_op's fast path",
        }[self.step]
