"""These rules report faults of the environment. Each judges facts, and recognises its own errors in text."""

from ...environment.facts import Environment
from ...model.report import Finding
from . import (
    build_tool_missing,
    cache_unusable,
    compiler_missing,
    cuda_toolchain,
    extension_abi,
    extension_build,
    gpu_unsupported,
    python_headers_missing,
    python_unsupported,
    rocm_toolchain,
    torch_too_old,
    triton_duplicate,
    triton_missing,
    triton_shadowed,
    triton_skew,
    triton_wrong_vendor,
)

FAULTS = tuple(
    module.FAULT
    for module in (
        triton_skew, triton_duplicate, triton_missing, triton_wrong_vendor, triton_shadowed, python_unsupported,
        compiler_missing, python_headers_missing, build_tool_missing, cuda_toolchain, rocm_toolchain, gpu_unsupported,
        cache_unusable, extension_abi, extension_build, torch_too_old,
    )
)  # fmt: skip


def inspect(environment: Environment) -> list[Finding]:
    return [finding for fault in FAULTS for finding in fault.inspect(environment)]
