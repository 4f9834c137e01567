"""Works out which triton a torch needs, and the commands that leave only that one installed."""

import re
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from ...environment.builds import series, version_in
from ...environment.facts import Environment, Installer, System, Torch
from ...model.env_checks import Vendor
from .fault import Remedy
from .releases import FIRST_WITH_SHORT_PROVIDER_NAMES, RELEASES, Series, triton_for
from .shell import Shell, in_turn

_OFFICIAL_TAG = re.compile(r"cpu|xpu|cu\d+|rocm\d+(\.\d+){1,2}")
_OLDEST_FOR_WINDOWS = (3, 1)
_LAST_ON_PYTORCH_CHANNEL = (2, 5)


@dataclass(frozen=True)
class TritonRequirement:
    name: str
    specifier: SpecifierSet
    is_pinned_by_torch: bool

    def __str__(self) -> str:
        return f"{self.name}{self.specifier}"

    @property
    def series(self) -> Series | None:
        exact = (version_in(clause.version) for clause in self.specifier if clause.operator in ("==", "===", "~="))
        return next((series(version) for version in exact if version), None)

    def accepts(self, version: Version) -> bool:
        """Return whether this triton fits. Patch releases and builds within a series have the same interface."""
        if self.series:
            return series(version) == self.series
        return self.specifier.contains(Version(version.base_version), prereleases=True)


def wanted_triton(environment: Environment) -> TritonRequirement | None:
    torch = environment.torch
    if torch is None:
        return None
    needs_triton_windows = environment.host.system is System.WINDOWS and torch.vendor is not Vendor.XPU
    if torch.pin and not needs_triton_windows:
        return TritonRequirement(canonicalize_name(torch.pin.name), torch.pin.specifier, is_pinned_by_torch=True)
    version = _prerelease_triton(environment, torch) or triton_for(torch.version)
    if version is None:
        return None
    major, minor = map(int, version.split(".")[:2])
    if needs_triton_windows:
        return TritonRequirement(
            "triton-windows", SpecifierSet("=={}.{}.*".format(*max((major, minor), _OLDEST_FOR_WINDOWS))), False
        )
    if torch.vendor in (Vendor.ROCM, Vendor.XPU):
        prefix = "" if series(torch.version) >= FIRST_WITH_SHORT_PROVIDER_NAMES else "pytorch-"
        return TritonRequirement(
            f"{prefix}triton-{torch.vendor.value.lower()}", SpecifierSet(f"=={major}.{minor}.*"), False
        )
    return TritonRequirement("triton", SpecifierSet(f"=={version}"), is_pinned_by_torch=False)


def _prerelease_triton(environment: Environment, torch: Torch) -> str | None:
    """Return the installed triton series if it suits a nightly or vendor pre-release, which may predate a new pin."""
    if not torch.version.is_prerelease or series(torch.version) not in RELEASES:
        return None
    earlier = (
        triton_for(Version(f"{torch.version.major}.{max(torch.version.minor - back, 0)}.9")) for back in (0, 1, 2)
    )
    plausible = [tuple(map(int, version.split(".")[:2])) for version in earlier if version]
    came_with_it = (provider.version for provider in environment.providers if provider.version.local)
    any_version = (provider.version for provider in environment.providers if series(provider.version) in plausible[:2])
    version = next((candidate for candidate in (*came_with_it, *any_version) if series(candidate) in plausible), None)
    return f"{version.major}.{version.minor}.*" if version else None


def index_of(torch: Torch) -> tuple[str, ...]:
    """Return pip's arguments for the index that an official build of torch came from."""
    if not _OFFICIAL_TAG.fullmatch(torch.version.local or ""):
        return ()
    channel = "nightly/" if torch.version.is_devrelease else ""
    return "--index-url", f"https://download.pytorch.org/whl/{channel}{torch.version.local}"


def replace_triton(environment: Environment, *, from_scratch: bool = False) -> Remedy:
    """Return the remedy that all faults of triton's installation share, so that two findings never disagree."""
    torch, wanted, shell = environment.torch, wanted_triton(environment), Shell(environment.host)
    if torch is None or wanted is None:
        return _without_a_version(environment)
    providers, package = environment.providers_in_use or environment.providers, environment.package
    from_scratch |= len(providers) > 1 or any(provider.absent for provider in providers)
    from_scratch |= bool(package and package.is_installed and not (package.is_whole and providers))
    by_conda = environment.host.installer is Installer.CONDA and wanted.name == "triton"
    name = "torchtriton" if by_conda and series(torch.version) <= _LAST_ON_PYTORCH_CHANNEL else wanted.name
    to_remove = [
        provider
        for provider in providers
        if from_scratch or provider.name != name or (provider.installer is Installer.CONDA) != by_conda
    ]

    steps = []
    if condas := [provider.name for provider in to_remove if provider.installer is Installer.CONDA]:
        steps.append(shell.conda("remove", "--force", *condas))
    if pips := [provider.name for provider in to_remove if provider.installer is not Installer.CONDA]:
        steps += (shell.pip("uninstall", "-y", *names) for names in _rounds(pips))
    if from_scratch and package and package.is_installed:
        steps.append(shell.remove_folder(package.path))
    is_on_pypi = wanted.name in ("triton", "triton-windows") and "+" not in str(wanted.specifier)
    if by_conda:
        channel = "pytorch" if name == "torchtriton" else "conda-forge"
        release = "{}.{}".format(*wanted.series) if wanted.series else None
        steps.append(shell.conda("install", "-c", channel, f"{name}={release}" if release else str(wanted)))
    else:
        steps.append(shell.pip("install", str(wanted), *(() if is_on_pypi else index_of(torch))))

    advice = f"Install the triton that torch {torch.version} was written for"
    if len(to_remove) > 1:
        advice = "Remove every triton distribution, since they share their files. Then install the one torch wants"
    elif to_remove or from_scratch:
        advice = f"Remove what is there, and install the triton that torch {torch.version} was written for"
    if not (is_on_pypi or by_conda or index_of(torch)):
        advice += ", adding the index that this torch came from"
    return Remedy(f"{advice}:", in_turn(steps))


def _rounds(names: list[str]) -> list[list[str]]:
    """Return the names for each `pip uninstall` in turn, since pip removes one record of a name at a time."""
    return [
        sorted({name for name in names if names.count(name) > round_}) for round_ in range(max(map(names.count, names)))
    ]


def _without_a_version(environment: Environment) -> Remedy:
    if environment.torch:
        return Remedy(f"Install the triton that came with torch {environment.torch.version}, from the same index.")
    pins = ", ".join(
        f"{major}.{minor}: {release.tritons[-1].rpartition('.')[0]}" for (major, minor), release in RELEASES.items()
    )
    advice = f"Keep one triton, in the series that your torch pins ({pins}). In that environment, this prints how:"
    return Remedy(advice, "compilecheck env --quick")
