from collections.abc import Iterator

from ...environment.facts import Environment, System
from ...model.report import Finding
from ..rule import Family, Rule
from .fault import Fault, error_if, found, sign
from .wanted import replace_triton

RULE = Rule(
    id="triton-missing",
    family=Family.ENVIRONMENT,
    summary="torch is built for a GPU, and no triton is installed.",
    why="""
        Inductor writes its GPU kernels in Triton. torch installs it only on Linux, and older releases only on
        x86_64. A CPU build needs none, and on a machine without a GPU this is a warning.

        torch also says "Cannot find a working triton installation" when triton is there in another release.
    """,
    remedy="Install the triton that torch pins. On Windows that is `triton-windows`, in the same release.",
    bad="torch._inductor.exc.TritonMissing: Cannot find a working triton installation.",
    good="ModuleNotFoundError: No module named 'tritonclient'",
)


def _inspect(environment: Environment) -> Iterator[Finding]:
    torch = environment.torch
    is_absent = environment.package is None if environment.is_local else not environment.providers
    if not (torch and torch.vendor and torch.is_for_gpu and is_absent and environment.lists_every_provider):
        return
    if environment.host.system is System.MACOS:
        return
    evidence = [f"{provider} is listed as installed, but its files are gone" for provider in environment.providers]
    absent = "`import triton` would find nothing" if environment.is_local else "no package that provides it is listed"
    has_no_gpu = environment.gpus == ()
    yield found(
        RULE,
        f"torch {torch.version} needs triton to compile for {torch.vendor.value}, and there is none",
        replace_triton(environment),
        *(evidence or [absent]),
        *(["no GPU is visible, and compiling for the CPU does not need it"] if has_no_gpu else []),
        severity=error_if(not has_no_gpu),
    )


FAULT = Fault(
    RULE,
    _inspect,
    signs=(
        sign(
            RULE,
            "working triton",
            "cannot find a working triton installation",
            "torch finds no triton that it can use: there is none, or it is another release",
            replace_triton,
        ),
        sign(RULE, "no module named", r"no module named 'triton'(?!\.)", "triton is not installed", replace_triton),
    ),
    follows_from=("triton-shadowed", "triton-skew", "triton-duplicate", "triton-wrong-vendor"),
)
