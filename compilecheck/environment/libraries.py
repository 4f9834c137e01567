"""Finds installed kernel libraries, and extensions that are linked against torch."""

import glob
import itertools
import os
import re
from collections.abc import Iterator, Sequence

from packaging.utils import canonicalize_name

from ..model.code import is_inside
from .builds import PROVIDERS
from .distributions import Distribution
from .facts import Library

_KERNEL_LIBRARIES = {
    "aiter": "aiter", "amd-aiter": "aiter", "bitsandbytes": "bitsandbytes", "cupy": "cupy",
    "flashinfer-python": "flashinfer", "flydsl": "flydsl", "helion": "helion", "liger-kernel": "liger_kernel",
    "ninetoothed": "ninetoothed", "numba": "numba", "nvidia-cutlass-dsl": "cutlass", "tilelang": "tilelang",
    "warp-lang": "warp",
}  # fmt: skip
_BINARY = re.compile(r"\.so(\.\d+)*$")
_USES_TORCH = re.compile(rb"\0(?:libc10|libtorch|_ZNK?(?:3c10|2at|5torch))")


def find_libraries(distributions: Sequence[Distribution]) -> Iterator[Library]:
    visible = {distribution.name: distribution for distribution in reversed(distributions)}
    for name, distribution in sorted(visible.items()):
        if name == "torch" or name in PROVIDERS:
            continue
        binaries = {
            path: names for path in _binaries(distribution) if _USES_TORCH.search(names := _dynamic_names(path))
        }
        known = _KERNEL_LIBRARIES.get(re.sub(r"-(cuda|rocm).*", "", name))
        modules = [known] if known else []
        for path, names in binaries.items():
            modules += _importers(path, names, distribution)
        if modules or binaries:
            needs = (needed for needed in distribution.requirements() if canonicalize_name(needed.name) == "torch")
            yield Library(
                name,
                distribution.version,
                tuple(dict.fromkeys(modules)),
                tuple(binaries),
                distribution.installer,
                next(needs, None),
            )


def _binaries(distribution: Distribution) -> list[str]:
    paths = [os.path.join(distribution.site, path) for path in distribution.files(containing=".so")]
    if project := distribution.editable_project:  # built in place, where RECORD does not list it
        for name, folder in itertools.product(distribution.top_level, (project, os.path.join(project, "src"))):
            stem = glob.escape(os.path.join(folder, name))
            paths += sorted(glob.glob(f"{stem}.*so") + glob.glob(f"{stem}/**/*.so", recursive=True))
    return [path for path in paths if _BINARY.search(path)]


def _importers(binary: str, dynamic_names: bytes, distribution: Distribution) -> list[str]:
    """Return the top-level modules whose import should load the binary."""
    if not is_inside(binary, distribution.site):
        return distribution.top_level
    folder, separator, _ = os.path.relpath(binary, distribution.site).partition(os.sep)
    top = folder if separator else folder.partition(".")[0]
    return [top] if top.isidentifier() and (separator or f"PyInit_{top}".encode() in dynamic_names) else []


def _dynamic_names(path: str) -> bytes:
    """Return an ELF file's table of the libraries and symbols that it links with."""
    from elftools.common.exceptions import ELFError  # `env --quick` reads no binaries, and would feel the import
    from elftools.elf.elffile import ELFFile

    try:
        with open(path, "rb") as file:
            section = ELFFile(file).get_section_by_name(".dynstr")
            return bytes(section.data()) if section else b""
    except (OSError, ValueError, ELFError):
        return b""
