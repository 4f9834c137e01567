import re
from collections.abc import Iterator

from packaging.version import Version

from ...environment.facts import Environment, MissingName, Torch
from ...environment.log import Spot, frames_in
from ...model.code import Owner
from ...model.report import Finding, Severity
from ..rule import Family, Rule, Sign
from .fault import Fault, Remedy, found, sign
from .releases import known_conflict
from .wanted import TritonRequirement, replace_triton, wanted_triton

RULE = Rule(
    id="triton-skew",
    family=Family.ENVIRONMENT,
    summary="The installed triton is not the release that this torch was written for.",
    why="""
        Inductor uses triton's internals, which change with each release. Another package can upgrade triton, and
        a vendor's or a CPU build of torch has no pin to stop it. With torch 2.4 to 2.8 and triton 3.5 or later,
        every inductor compile fails, even on the CPU and with no kernel of yours in it.

        The installed release is compared with torch's pin, or else with a table, and the names that torch imports
        from triton are looked up in triton's source. On a CPU build it is an error only if CPU compiles fail too.
    """,
    remedy="Install the triton that torch pins. If another package needs the newer triton, upgrade torch to match.",
    bad="ImportError: cannot import name 'triton_key' from 'triton.compiler.compiler'",
    good="ImportError: cannot import name 'InferInput' from 'tritonclient.http'",
)

_NAMES_SHOWN = 3


def _inspect(environment: Environment) -> Iterator[Finding]:
    torch, package, wanted = environment.torch, environment.package, wanted_triton(environment)
    if torch is None or (package and not package.is_whole):
        return
    missing = sorted(package.missing_names if package else (), key=lambda name: not name.on_every_device)
    for name, version in _candidates(environment):
        known = known_conflict(torch.version, version)
        is_off = wanted is not None and not wanted.accepts(version)
        if not (is_off or missing):
            continue
        evidence = [_pin(torch, wanted)] if wanted and is_off else []
        evidence += map(_unresolved, missing[:_NAMES_SHOWN])
        if known and not missing:
            where = "every inductor compile" if known.on_every_device else "compiling for a GPU"
            evidence.append(f"with this pair, {where} is known to fail: {known.error}")
        stops_cpu = any(lacked.on_every_device for lacked in missing) or bool(known and known.on_every_device)
        if stops_cpu or (is_off and torch.is_for_gpu):
            severity = Severity.ERROR
        else:
            # Without a tag or a list of NVIDIA's packages, a listing may be of either kind of build.
            severity = Severity.WARNING if torch.is_for_gpu or torch.vendor is None else Severity.NOTE
        message = f"torch {torch.version} was not written for {name} {version}"
        if not is_off:
            message = f"{name} {version} lacks what torch {torch.version} imports from it"
        if severity is Severity.NOTE:
            message += ", though a CPU build generates no Triton code"
        remedy = replace_triton(environment, from_scratch=not is_off)
        yield found(RULE, message, remedy, *evidence, severity=severity)
        return


def _candidates(environment: Environment) -> list[tuple[str, Version]]:
    """Return each triton that may be the one in use. A listing does not tell which provider owns the files."""
    providers, package = environment.providers_in_use, environment.package
    named = [(provider.name, provider.version) for provider in providers]
    if not environment.is_local:
        return named
    return named[:1] or ([("triton", package.version)] if package and package.version else [])


def _pin(torch: Torch, wanted: TritonRequirement) -> str:
    if wanted.is_pinned_by_torch:
        return f"torch's metadata requires {wanted}"
    if torch.version.is_prerelease:
        return f"torch {torch.version.public} is a pre-release with no pin, which should have come with {wanted}"
    return f"torch {torch.version.base_version} goes with {wanted}, by the table of releases"


def _unresolved(missing: MissingName) -> str:
    what = f"{missing.name} from {missing.module}" if missing.name else missing.module
    return f"{missing.file}:{missing.line} imports {what}, which is not there"


def _lacks(match: re.Match[str], spot: Spot, environment: Environment) -> Finding:
    what = ".".join(match[group] for group in ("module", "name") if match.groupdict().get(group))
    asker = next((frame for frame in reversed(frames_in(spot.traceback)) if frame.package != "triton"), None)
    if asker is None or asker.owner not in (Owner.USER, Owner.LIBRARY) or what.lower().endswith("triton_key"):
        who = "torch" if asker or what.lower().endswith("triton_key") else "the code"
        return found(
            RULE, f"{who} needs `{what}`, which the installed triton does not have", replace_triton(environment)
        )
    who = asker.package or asker.file
    remedy = Remedy(
        f"Keep the triton that torch pins, and use a release of `{who}` that was written for it; "
        "or change torch and triton together."
    )
    return found(RULE, f"`{who}` needs `{what}`, which the installed triton does not have", remedy)


_CLASSES = "CompiledKernel|KernelMetadata|JITFunction|ASTSource|Autotuner|CUDAOptions|HIPOptions"
_IN_INDUCTOR = ("torch/_inductor", "torch._inductor", "torch/_higher_order_ops", "backend='inductor'")

FAULT = Fault(
    RULE,
    _inspect,
    signs=(
        Sign("cannot import name", r"name '(?P<name>\w+)' from '(?P<module>triton(?:\.(?!_C\.)\w+)*)'", _lacks),
        Sign("triton_key", r"cannot import name '(?P<name>triton_key)'(?! from ')", _lacks),
        Sign("no module named", r"no module named '(?P<module>triton(?:\.\w+)+)'", _lacks),
        Sign("has no attribute", r"module '(?P<module>triton(?:\.\w+)*)' has no attribute '(?P<name>\w+)'", _lacks),
        Sign(
            "has no attribute",
            r"'(?P<module>\w+)'(?: object)? has no attribute '(?P<name>launch_e\w+_hook|cluster_dims|num_ctas)'",
            _lacks,
        ),
        Sign(
            "has no attribute",
            rf"'(?P<module>{_CLASSES})'(?: object)? has no attribute '(?P<name>\w+)'",
            _lacks,
            _IN_INDUCTOR,
        ),
        sign(
            RULE,
            "dataclass type or instance",
            "must be called with a dataclass type or instance",
            "torch expects triton's `AttrsDescriptor` to be a dataclass, and in the installed triton it is not",
            replace_triton,
            "runtime/hints.py",
            "attrsdescriptor",
        ),
    ),
    follows_from=("triton-shadowed",),
)
