"""Asks `adapt` what it covers and what it has run. The target may use its own copy of compilecheck, beside ours."""

import sys
from types import FrameType
from typing import Any

from ...model.codec import decode, encode
from ...model.events import KernelsAdapted
from ...model.report import Adapted
from ...model.targets import is_importable


def _copies() -> list[Any]:
    names = {"compilecheck", __name__.partition(".")[0]}
    return [sys.modules[name] for package in sorted(names) if (name := f"{package}.adapting") in sys.modules]


def is_adapted(frame: FrameType) -> bool:
    module = sys.modules.get(frame.f_globals.get("__name__", ""))
    return any(copy.covers(frame.f_code) or copy.covers(module) for copy in _copies())


def take_adapted() -> KernelsAdapted:
    """Return the adapted packages, and the kernels that compiled code has called since the last time."""
    packages = (package for copy in _copies() for package in copy.packages() if is_importable(package))
    kernels = (decode(Adapted, encode(kernel)) for copy in _copies() for kernel in copy.take_called())
    return KernelsAdapted(tuple(packages), tuple(kernels))
