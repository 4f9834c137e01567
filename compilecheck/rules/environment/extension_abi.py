import re
from collections.abc import Iterator

from packaging.utils import canonicalize_name

from ...environment.facts import Environment, Installer, Library
from ...environment.log import Spot, frame_at, frames_in
from ...model.code import Owner
from ...model.env_checks import Vendor
from ...model.report import Finding
from ..rule import Family, Rule, Sign
from .fault import Fault, Remedy, error_if, found, sign
from .shell import Shell, in_turn
from .wanted import index_of

RULE = Rule(
    id="extension-abi",
    family=Family.ENVIRONMENT,
    summary="A compiled extension was built for another torch, another CUDA or another C++ library.",
    why="""
        torch's C++ interface changes with each release, and its strings changed ABI in 2.6. An extension links
        against the torch that it was built with; pip builds in an isolated environment, with whichever torch is
        newest, and caches the result. `env` imports each installed package that links against torch.
    """,
    remedy="Install the extension's wheel for this exact torch, or build it again against the installed one.",
    bad="ImportError: /venv/lib/python3.12/site-packages/fused/_C.so: undefined symbol: _ZN3c104cuda9SetDeviceEi",
    good="ImportError: /usr/lib/libcurl.so.4: undefined symbol: SSL_CTX_set_keylog_callback",
)

_MATCHED_WHEELS = ("torchvision", "torchaudio")


def _undefined(match: re.Match[str], spot: Spot, environment: Environment) -> Finding:
    name, library = _culprit(spot, environment)
    torch = f"torch {environment.torch.version}" if environment.torch else "the installed one"
    evidence = []
    if library and library.needs_torch and not _fits(library, environment):
        evidence.append(f"{library.name} {library.version} requires torch{library.needs_torch.specifier}")
    if re.search(r"undefined symbol: \w*(?:E|RK)Ss", match[0]):
        evidence.append("`Ss` in the symbol is the string of the old C++ ABI, which torch left in 2.6")
    if gpu := re.search(r"lib(?:c10|torch)_(cuda|hip|xpu)", match[0]):
        evidence.append(f"it needs a torch that was built with {gpu[1].upper()}")
    message = f"{f'`{name}`' if name else 'an extension'} was built for another torch than {torch}"
    return found(RULE, message, _rebuild(environment, name, library), *evidence)


def _for_another_cuda(match: re.Match[str], spot: Spot, environment: Environment) -> Finding | None:
    """Return a finding for a missing CUDA library, unless it is torch's own or of the release that torch has."""
    (name, library), torch, frames = _culprit(spot, environment), environment.torch, frames_in(spot.traceback)
    own = _cuda_major(torch.toolkit) if torch and torch.vendor is Vendor.CUDA else None
    is_torchs = bool(frames) and frames[-1].owner is Owner.TORCH and frames[-1].module != "torch._ops"
    if own == match[1] or (is_torchs and not (own and name)) or not (name or own):
        return None
    but = f"torch has CUDA {own}" if own else "this environment does not have it"
    message = f"{f'`{name}`' if name else 'an extension'} was built for CUDA {match[1]}, and {but}"
    return found(RULE, message, _rebuild(environment, name, library))


def _inspect(environment: Environment) -> Iterator[Finding]:
    """Yield a finding for each package whose version says that it was built for another major release of CUDA."""
    torch = environment.torch
    own = _cuda_major(torch.toolkit) if torch and torch.vendor is Vendor.CUDA else None
    for library in environment.libraries if own else ():
        tag = re.search(r"\+.*?cu(?:da)?(1\d)", library.version)
        if tag and tag[1] != own:
            message = f"`{library.name}` was built for CUDA {tag[1]}, and torch has CUDA {own}"
            remedy, evidence = _rebuild(environment, library.name, library), f"its version is {library.version}"
            # The others load if the older CUDA's libraries are installed too.
            yield found(RULE, message, remedy, evidence, severity=error_if(library.name in _MATCHED_WHEELS))


def _cuda_major(toolkit: str | None) -> str | None:
    return toolkit.partition(".")[0] if toolkit else None


def _culprit(spot: Spot, environment: Environment) -> tuple[str | None, Library | None]:
    binary = re.search(r"([^\s:]+\.so[\d.]*): undefined", spot.line, re.IGNORECASE)
    frames = [*frames_in(spot.traceback), *([frame_at(binary[1], 0, "")] if binary else [])]
    packages = [frame.package for frame in frames if frame.owner is Owner.LIBRARY]
    if binary and not re.search(r"-packages/[^/]+/", binary[1], re.IGNORECASE):
        packages = packages[:-1] or packages  # a lone module is often named unlike its distribution
    for library in environment.libraries:
        if any(path in spot.line for path in library.binaries) or (
            not binary and set(packages[-1:]) & {*library.modules}
        ):
            return library.name, library
    return canonicalize_name(packages[-1]) if packages else None, None


def _fits(library: Library, environment: Environment) -> bool:
    needs, torch = library.needs_torch, environment.torch
    return not (needs and torch) or needs.specifier.contains(torch.version, prereleases=True)


def _rebuild(environment: Environment, name: str | None, library: Library | None) -> Remedy:
    shell, torch = Shell(environment.host), environment.torch
    if name is None or not re.fullmatch(r"[a-z0-9][a-z0-9-]*", name):
        return Remedy("Build it again against this torch, after deleting its `build` folder or its cached build.")
    if library and library.installer is Installer.CONDA:
        return Remedy("Let conda choose the build for this torch:", shell.conda("install", "--force-reinstall", name))
    if name in _MATCHED_WHEELS or (library and not _fits(library, environment)):
        if torch is None:
            return Remedy(f"Install the release of {name} that goes with your torch, from the same index.")
        steps = (
            shell.pip("uninstall", "-y", name),
            shell.pip("install", name, f"torch=={torch.version.public}", *index_of(torch)),
        )
        return Remedy("Install its release for this torch:", in_turn(steps))
    fresh = "--no-cache" if environment.host.installer is Installer.UV else "--no-cache-dir"
    flags = "--force-reinstall", "--no-deps", "--no-build-isolation", fresh, "--no-binary", name
    advice = "Install its wheel for this exact torch, or build it from source. If it comes from a package index:"
    return Remedy(
        advice, shell.pip("install", *flags, f"{name}=={library.version.partition('+')[0]}" if library else name)
    )


def _newer_runtime(environment: Environment) -> Remedy:
    command = Shell(environment.host).conda("install", "-c", "conda-forge", "libstdcxx-ng")
    if environment.is_local and not environment.host.conda_prefix:
        return Remedy("Put a newer libstdc++ first on LD_LIBRARY_PATH, or build with the system's own compiler.")
    return Remedy("Update the copy that is loaded, which in a conda environment is conda's:", command)


_OLD_RUNTIME = "the libstdc++ that is loaded is too old: a binary needs `{0}`"
FAULT = Fault(
    RULE,
    _inspect,
    signs=(
        Sign(
            "cannot open shared object",
            r"\blib(?:cudart|cublas(?:Lt)?|nvrtc)\.so\.(\d+)[\d.]*: cannot open",
            _for_another_cuda,
        ),
        Sign(
            "different cuda",
            r"were compiled with different CUDA (?:major )?versions\. .*(?:vision|audio) has CUDA version[= ](\d+)",
            _for_another_cuda,
        ),
        Sign(
            "undefined symbol",
            r"undefined symbol: (?:_Z(?:T[IVS])?NK?(?:3c10|2at|5torch|6caffe2)|_Z\w*N(?:3c10|2at)\d"
            r"|aoti_torch_|THP)\w*",
            _undefined,
        ),
        Sign("cannot open shared object", r"\blib(?:c10|torch)_(?:cuda|hip|xpu)\w*\.so: cannot open", _undefined),
        Sign("torchvision::nms", "operator torchvision::nms does not exist", _undefined),
        sign(RULE, "libstdc++", r"version '((?:GLIBCXX|CXXABI)_[\d.]+)' not found", _OLD_RUNTIME, _newer_runtime),
        sign(RULE, "glibcxx_", r"version '(GLIBCXX_[\d.]+)' not found", _OLD_RUNTIME, _newer_runtime),
    ),
)
