"""Builds an `Environment` from a pasted package listing, or from the output of torch's `collect_env`."""

import re
from collections.abc import Sequence

from packaging.version import Version

from ..model.env_checks import Gpu, Vendor
from ..model.errors import UsageError
from .builds import PROVIDERS, vendor_in, version_in
from .facts import Environment, Host, Installer, Library, Provider, Python, System, Tool, Tools, Torch
from .listing import Line, Listing, Row, tidy

LARGEST_LISTING = 2**23
_ALWAYS_BESIDE_TORCH = {"filelock", "fsspec", "jinja2", "networkx", "sympy", "typing-extensions"}
_VENDOR_PACKAGES = (
    (Vendor.XPU, re.compile(r"intel-(sycl-rt|pti)")),
    (Vendor.ROCM, re.compile(r"rocm-sdk-core")),
    (Vendor.CUDA, re.compile(r"nvidia-(cudnn|cublas)(-cu\d+)?|pytorch-cuda")),
    (Vendor.CPU, re.compile(r"cpuonly")),
)
_BEFORE_VOLTA = (
    (61, re.compile(r"gtx? 10\d0|mx[123]\d0|tesla p(4|6|40)\b|quadro p\d|titan x(p| \(pascal)")),
    (60, re.compile(r"tesla p100|quadro gp100")),
    (52, re.compile(r"gtx 9\d0|gtx titan x|tesla m\d|quadro m\d")),
    (37, re.compile(r"tesla k80")),
)
_UNKNOWN = ("could not collect", "n/a", "none")


def described_in(text: str, name: str) -> Environment:
    lines = tidy(text)
    listing = Listing(lines)
    fields = dict(line.text.split(": ", 1) for line in reversed(lines) if ": " in line.text)
    torch = listing.find("torch")
    if torch is None:
        what = "names no version of torch" if listing.names or "torch" in text.lower() else "lists no packages"
        raise UsageError(f"{name} {what}. Paste the output of `pip list` or `python -m torch.utils.collect_env`.")
    # Its filter lets triton through, so an absence there is real.
    by_collect_env = any("[pip" in line.prefix and "==" in line.text for line in lines)
    build = _torch(torch, listing, fields)
    host = _host(torch, listing, fields, lines)
    return Environment(
        host=host,
        python=_python(torch, listing, fields, lines),
        torch=build,
        providers=_providers(listing),
        lists_every_provider=by_collect_env or not _ALWAYS_BESIDE_TORCH.isdisjoint(listing.names),
        gpus=_gpus(build, fields, lines),
        tools=_tools(build, host, fields),
        libraries=tuple(Library(row.name, str(row.version), ()) for row in listing.rows if _is_extension(row)),
    )


def _is_extension(row: Row) -> bool:
    """Return whether its version has the tag of a build, as in `2.8.3+cu12torch2.9`."""
    return bool(row.version.local) and row.name != "torch" and row.name not in PROVIDERS


def _known(fields: dict[str, str], key: str) -> str | None:
    return None if fields.get(key, "none") in _UNKNOWN else fields[key]


def _torch(row: Row, listing: Listing, fields: dict[str, str]) -> Torch:
    clues = [vendor_in(row.version.local or ""), vendor_in(row.build if row.by_conda else "")]
    for vendor in (Vendor.ROCM, Vendor.CUDA):
        if toolkit := _known(fields, f"{vendor.value.lower()} used to build pytorch"):
            clues.insert(0, (vendor, toolkit))
    if fields.get("cuda used to build pytorch") == "none":
        clues.append((Vendor.CPU, None))
    clues += ((vendor, None) for vendor, pattern in _VENDOR_PACKAGES if any(map(pattern.fullmatch, listing.names)))
    return Torch(row.version, *next((clue for clue in clues if clue[0]), (None, None)))


def _providers(listing: Listing) -> tuple[Provider, ...]:
    rows = {name: row for name in listing.names if name in PROVIDERS and (row := listing.find(name))}
    condas, pips = rows.get("torchtriton"), rows.get("triton")
    if condas and pips and condas.version.release[:2] == pips.version.release[:2]:
        del rows["triton"]  # the same files, as pip sees them
    return tuple(Provider(row.name, row.version, Installer.CONDA if row.by_conda else None) for row in rows.values())


def _python(torch: Row, listing: Listing, fields: dict[str, str], lines: Sequence[Line]) -> Python | None:
    stated = fields.get("python version", "")
    if version := version_in(stated.partition(" ")[0]):
        return Python(Version(version.base_version), "free-threading" in stated)
    if row := listing.find("python"):
        return Python(Version(row.version.base_version), bool(re.search(r"cp3\d+t", row.build)))
    if by_uv := next(
        filter(None, (re.match(r"using c?python (3\.\d{1,3}\.\d{1,3})", line.text) for line in lines)), None
    ):
        return Python(Version(by_uv[1]))
    tag = re.search(r"(?:cp3\d+-cp|py)3\.?(\d\d)(t?)", torch.build)
    return Python(Version(f"3.{tag[1]}"), bool(tag[2])) if tag else None


def _host(torch: Row, listing: Listing, fields: dict[str, str], lines: Sequence[Line]) -> Host:
    platform = f"{fields.get('python platform', '')} {fields.get('os', '')}"
    system = None
    if "linux" in platform:
        system = System.LINUX
    elif "macos" in platform:
        system = System.MACOS
    elif "windows" in platform or {"triton-windows", "pywin32", "vs2015-runtime"}.intersection(listing.names):
        system = System.WINDOWS
    by_uv = any(re.match(r"using c?python .* environment|(\$ )?uv (pip|tree)", line.text) for line in lines)
    installer = Installer.CONDA if torch.by_conda else Installer.UV if by_uv else Installer.PIP
    return Host(system, _known(fields, "os"), installer)


def _gpus(torch: Torch, fields: dict[str, str], lines: Sequence[Line]) -> tuple[Gpu, ...] | None:
    if torch.vendor not in (Vendor.CUDA, Vendor.ROCM) or "is cuda available" not in fields:
        return None
    if fields["is cuda available"] != "true":
        return ()
    names = dict.fromkeys(match[1] for line in lines if (match := re.search(r"\bgpu \d+: (.+)", line.text)))
    return tuple(Gpu(name.upper(), torch.vendor, capability=_capability(name)) for name in names or ["a gpu"])


def _capability(name: str) -> int | None:
    return next((capability for capability, pattern in _BEFORE_VOLTA if pattern.search(name)), None)


def _tools(torch: Torch, host: Host, fields: dict[str, str]) -> Tools:
    compilers = {fields.get("gcc version"), fields.get("clang version")}
    has_none = host.system is System.LINUX and compilers == {"could not collect"}
    release = re.match(r"\d{1,3}\.\d+", fields.get("cuda runtime version", ""))
    return Tools(
        cxx=Tool("GCC or Clang, by collect_env") if has_none else None,
        nvcc=Tool("nvcc", "nvcc", release[0]) if release and torch.vendor is Vendor.CUDA else None,
    )
