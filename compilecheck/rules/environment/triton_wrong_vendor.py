from collections.abc import Iterator

from ...environment.builds import PROVIDERS
from ...environment.facts import Environment
from ...model.env_checks import Vendor
from ...model.report import Finding
from ..rule import Family, Rule
from .fault import Fault, error_if, found, sign
from .wanted import replace_triton

RULE = Rule(
    id="triton-wrong-vendor",
    family=Family.ENVIRONMENT,
    summary="The installed triton was built for another kind of GPU than torch was.",
    why="""
        PyPI's `triton` has backends for NVIDIA and AMD, so it suits a ROCm build too. Intel's GPUs need the XPU
        distribution, which any package that depends on `triton` displaces.

        In a real environment the backends are read from triton's folder. A listing gives only its name.
    """,
    remedy="Uninstall it, and install the distribution from the index that torch came from.",
    bad="""
          File "/venv/lib/python3.12/site-packages/torch/_inductor/runtime/triton_helpers.py", line 51, in set_driver
        RuntimeError: 0 compatible backends for target (xpu) ([]). There should only be one.
    """,
    good="UserWarning: XPU device count is zero!",
)

_BACKENDS = {Vendor.CUDA: "nvidia", Vendor.ROCM: "amd", Vendor.XPU: "intel"}


def _inspect(environment: Environment) -> Iterator[Finding]:
    torch, package, providers = environment.torch, environment.package, environment.providers_in_use
    if not (torch and torch.vendor in _BACKENDS):
        return
    assert torch.vendor
    needed, name = _BACKENDS[torch.vendor], providers[0] if providers else "triton"
    message = f"{name} is not built for {torch.vendor.value}, which torch {torch.version} is for"
    if package and package.backends:
        if needed not in package.backends:
            evidence = f"triton/backends holds {' and '.join(package.backends)}, but not {needed}"
            yield found(RULE, message, replace_triton(environment), evidence)
        return
    suiting = (torch.vendor,) if torch.vendor is Vendor.XPU else (torch.vendor, None)
    made_for = [PROVIDERS.get(provider.name, torch.vendor) for provider in providers]
    if providers and not set(made_for).intersection(suiting):
        hardware = made_for[0].value if isinstance(made_for[0], Vendor) else made_for[0] or "NVIDIA and AMD GPUs"
        # Another vendor's build may well hold the stock backends too.
        severity = error_if(torch.vendor is Vendor.XPU)
        yield found(
            RULE, message, replace_triton(environment), f"{name} is the build for {hardware}", severity=severity
        )


FAULT = Fault(
    RULE,
    _inspect,
    signs=(
        sign(
            RULE,
            "compatible backends for target",
            r"\b0 compatible backends for target \((\w+)\)",
            "the installed triton has no backend for `{0}`",
            replace_triton,
        ),
    ),
)
