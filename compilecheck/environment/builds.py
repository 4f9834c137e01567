"""What the names and versions of torch's and triton's distributions tell."""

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
"""Distributions known to install `triton`, and the hardware each is for if not both NVIDIA's and AMD's.

A pasted listing has only names to go by. In a real environment, any distribution with the files counts.
"""

_TAGS = (
    (Vendor.XPU, re.compile(r"xpu")),
    (Vendor.ROCM, re.compile(r"(?:rocm|hip)(?:sdk)?(\d+(?:\.\d+)?)?")),
    (Vendor.CUDA, re.compile(r"cu(?:da)?(\d+)\.?(\d)(?!\d)|(?<![a-z])nv\d")),
    (Vendor.CPU, re.compile(r"cpu")),
)


def version_in(text: str) -> Version | None:
    """Also for a vendor's string that breaks PEP 440, of which the leading numbers are kept."""
    try:
        return Version(text[:200])
    except InvalidVersion:
        leading = re.match(r"\d{1,9}(?:\.\d{1,9})+(?:a\d{1,9})?", text)
        return Version(leading[0]) if leading else None


def vendor_in(tag: str) -> tuple[Vendor | None, str | None]:
    """The vendor and its toolkit's release, from a local version or a conda build string."""
    for vendor, pattern in _TAGS:
        if match := pattern.search(tag.lower()):
            return vendor, ".".join(filter(None, match.groups())) or None
    return None, None


def series(version: Version) -> tuple[int, int]:
    return version.major, version.minor
