"""Reads the vendor and the release from the names and versions of torch's and triton's distributions."""

import re

from packaging.version import InvalidVersion, Version

from ..model.env_checks import Vendor

PROVIDERS: dict[str, Vendor | str | None] = {
    "triton": None,
    "pytorch-triton": None,
    "torchtriton": None,
    "triton-windows": None,
    "triton-nightly": None,
    "triton-pascal": None,
    "fbtriton": None,
    "pytorch-triton-rocm": Vendor.ROCM,
    "triton-rocm": Vendor.ROCM,
    "pytorch-triton-xpu": Vendor.XPU,
    "triton-xpu": Vendor.XPU,
    "triton-ascend": "Ascend",
}
"""Maps each distribution known to install `triton` to its hardware, or to `None` for both NVIDIA's and AMD's.

A pasted listing has only names to go by. In a real environment, any distribution with the files counts.
"""

_TAGS = (
    (Vendor.XPU, re.compile(r"xpu")),
    (Vendor.ROCM, re.compile(r"(?:rocm|hip)(?:sdk)?(\d+(?:\.\d+)?)?")),
    (Vendor.CUDA, re.compile(r"cu(?:da)?(\d+)\.?(\d)(?!\d)|(?<![a-z])nv\d")),
    (Vendor.CPU, re.compile(r"cpu")),
)


def version_in(text: str) -> Version | None:
    """Parse a version. If a vendor's string breaks PEP 440, keep its leading numbers."""
    try:
        return Version(text[:200])
    except InvalidVersion:
        leading = re.match(r"\d{1,9}(?:\.\d{1,9})+(?:a\d{1,9})?", text)
        return Version(leading[0]) if leading else None


def vendor_in(tag: str) -> tuple[Vendor | None, str | None]:
    """Return the vendor and its toolkit's release, from a local version or a conda build string."""
    for vendor, pattern in _TAGS:
        if match := pattern.search(tag.lower()):
            return vendor, ".".join(filter(None, match.groups())) or None
    return None, None


def series(version: Version) -> tuple[int, int]:
    return version.major, version.minor
