from collections.abc import Iterator

from ...environment.facts import Environment
from ...model.env_checks import Vendor
from ...model.report import Finding, Severity
from ..rule import Family, Rule
from .fault import Fault, Remedy, error_if, found, sign
from .shell import Shell

RULE = Rule(
    id="rocm-toolchain",
    family=Family.ENVIRONMENT,
    summary="ROCm's linker or its HIP runtime cannot be found.",
    why="""
        FlyDSL, and triton up to 3.4, link each kernel with ROCm's `ld.lld`. Both load `libamdhip64.so` to launch it,
        and FlyDSL aborts the process if it cannot. This is an error with an AMD GPU, a warning with a ROCm build of
        torch, and otherwise a note.
    """,
    remedy="Install ROCm, and set `ROCM_PATH` if it is not in `/opt/rocm`. Triton also reads `TRITON_HIP_LLD_PATH`.",
    bad="Exception: ROCm linker /opt/rocm/llvm/bin/ld.lld not found. Set 'TRITON_HIP_LLD_PATH' to its path.",
    good="No ROCm runtime is found, using ROCM_HOME='/opt/rocm'",
)

_NO_LINKER = "ROCm's `ld.lld` cannot be found, so no kernel for an AMD GPU can be linked"
_NO_RUNTIME = "the HIP runtime cannot be found, so no kernel for an AMD GPU can be launched"


def _inspect(environment: Environment) -> Iterator[Finding]:
    is_rocm = bool(environment.torch and environment.torch.vendor is Vendor.ROCM)
    severity = error_if(environment.has_gpu) if is_rocm else Severity.NOTE
    lld, runtime = environment.tools.lld, environment.tools.hip_runtime
    if lld and not lld.works:
        yield found(RULE, _NO_LINKER, _linker(environment), lld.evidence, severity=severity)
    if runtime and not runtime.works:
        yield found(RULE, _NO_RUNTIME, _runtime(environment), runtime.evidence, severity=severity)


def _linker(environment: Environment) -> Remedy:
    lld = environment.tools.lld
    if lld is None or lld.variable == "TRITON_HIP_LLD_PATH":
        command = Shell(environment.host).system_install(apt="lld", dnf="lld")
        return Remedy(
            "Set TRITON_HIP_LLD_PATH to ROCm's `ld.lld`, or install the system's" + (":" if command else "."), command
        )
    return _rocm(environment)


def _rocm(environment: Environment) -> Remedy:
    return Remedy("Install ROCm, and set ROCM_PATH to the folder that holds its `llvm/bin/ld.lld`.")


def _runtime(environment: Environment) -> Remedy:
    return Remedy("Install ROCm, and put its `lib` folder on LD_LIBRARY_PATH.")


FAULT = Fault(
    RULE,
    _inspect,
    signs=(
        sign(RULE, "rocm linker", r"ROCm linker \S+ not found", _NO_LINKER, _linker),
        sign(
            RULE,
            "lld invocation failed",
            "lld invocation failed",
            "ROCm's `ld.lld` is missing, or too old to link the kernel",
            _rocm,
        ),
        sign(
            RULE,
            "libamdhip64",
            r"cannot locate libamdhip64|libamdhip64\.so[\d.]*: cannot open|not point to a valid libamdhip64",
            _NO_RUNTIME,
            _runtime,
        ),
        sign(
            RULE,
            "hip/hip_",
            r"(hip/hip_\w+\.h)(?:')?(?:: no such file| file not found)",
            "ROCm's header `{0}` cannot be found",
            _rocm,
        ),
        sign(
            RULE,
            "rocm_home environment",
            "ROCM_HOME environment variable is not set",
            "there is no ROCm to build the extension with",
            _rocm,
        ),
    ),
)
