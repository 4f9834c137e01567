"""Reads the facts about the installed torch from its files."""

import os
import re
from collections.abc import Sequence

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from ..model.env_checks import Vendor
from .builds import PROVIDERS, vendor_in, version_in
from .distributions import Distribution, read_text
from .facts import Torch
from .interpreter import Interpreter

_SETTING = re.compile(r"""^(\w+)(?: *:[^=\n]*)? *= *(?:['"](.*)['"]|None)""", re.MULTILINE)
_REFUSAL = re.compile(r"torch\.compile is not supported on Python (\d\.\d+)\+")
_VENDOR_SETTINGS = (("rocm", Vendor.ROCM), ("hip", Vendor.ROCM), ("xpu", Vendor.XPU), ("cuda", Vendor.CUDA))


def distribution_of_torch(folder: str | None, distributions: Sequence[Distribution]) -> Distribution | None:
    named = [dist for dist in distributions if dist.name == "torch"]
    beside = (dist for dist in named if folder and dist.site == os.path.realpath(os.path.dirname(folder)))
    return next(beside, named[0] if named else None)


def read_torch(interpreter: Interpreter, distribution: Distribution | None) -> Torch | None:
    folder = interpreter.modules["torch"]
    # PyPI's metadata says 2.7.1 where version.py says 2.7.1+cu126.
    settings = dict(_SETTING.findall(read_text(os.path.join(folder, "version.py")))) if folder else {}
    version = version_in(settings.get("__version__") or (distribution.version if distribution else ""))
    if version is None:
        return None
    vendor, toolkit = vendor_in(version.local or "")
    if "cuda" in settings:
        built_with = ((vendor, settings[name]) for name, vendor in _VENDOR_SETTINGS if settings.get(name))
        vendor, toolkit = next(built_with, (Vendor.CPU, None))
    refusal = _REFUSAL.search(read_text(os.path.join(folder, "__init__.py"))) if folder else None
    pin = _pin(distribution, interpreter) if distribution else None
    return Torch(version, vendor, toolkit, pin, Version(refusal[1]) if refusal else None)


def _pin(distribution: Distribution, interpreter: Interpreter) -> Requirement | None:
    """Return torch's triton pin. One that is marked for other platforms still says what torch was written for."""
    pins = [pin for pin in distribution.requirements() if canonicalize_name(pin.name) in PROVIDERS and pin.specifier]
    return next((pin for pin in pins if _applies(pin, interpreter)), pins[0] if pins else None)


def _applies(pin: Requirement, interpreter: Interpreter) -> bool:
    python = {"python_version": interpreter.version.rpartition(".")[0], "python_full_version": interpreter.version}
    try:
        return pin.marker is None or pin.marker.evaluate(python)
    except (UndefinedComparison, UndefinedEnvironmentName):
        return False


def imports_setuptools(folder: str) -> bool:
    """Return whether `cpp_extension`, from which inductor takes its include folders, imports setuptools."""
    source = read_text(os.path.join(folder, "utils", "cpp_extension.py"))
    return bool(re.search(r"^(import|from) setuptools", source, re.MULTILINE))
