"""Finds the distributions that installed `triton`, and what importing it would load."""

import base64
import hashlib
import os
import re
from collections.abc import Iterator, Sequence

from .builds import PROVIDERS, version_in
from .distributions import Distribution, entries, read_text
from .facts import Package, Provider
from .imports import missing_names
from .interpreter import Interpreter

_PARTS = ("language", "compiler", "runtime")


def find_providers(distributions: Sequence[Distribution], package: Package | None) -> Iterator[Provider]:
    for distribution in distributions:
        files = {
            path: digest
            for path, digest in distribution.files(containing="triton").items()
            if path.startswith("triton/") and path.endswith(".py")
        }
        if "triton/__init__.py" not in files and distribution.name not in PROVIDERS:
            continue
        if (version := version_in(distribution.version)) is None:
            continue
        folder = os.path.join(distribution.site, "triton")
        if not files and not os.path.isdir(folder) and package and package.is_whole:
            folder = package.path  # an editable install
        states = [_is_intact(os.path.join(distribution.site, path), digest) for path, digest in files.items()]
        yield Provider(
            distribution.name,
            version,
            distribution.installer,
            folder,
            recorded=len(files),
            intact=states.count(True),
            absent=states.count(None),
        )


def _is_intact(path: str, recorded: str) -> bool | None:
    """Return whether the file matches its recorded hash, or `None` if it is gone."""
    algorithm, _, digest = recorded.partition("=")
    try:
        with open(path, "rb") as file:
            content = file.read()
    except OSError:
        return None
    if algorithm not in ("sha256", "sha384", "sha512"):
        return True
    found = hashlib.new(algorithm, content)
    return digest.rstrip("=") in (base64.urlsafe_b64encode(found.digest()).decode().rstrip("="), found.hexdigest())


def find_package(interpreter: Interpreter, distributions: Sequence[Distribution]) -> Package | None:
    found = interpreter.modules["triton"]
    if found is None:
        return None
    site = os.path.realpath(os.path.dirname(found))
    path = os.path.join(site, os.path.basename(found))
    provider_sites = {dist.site for dist in distributions if dist.name in PROVIDERS}
    sites = {*map(os.path.realpath, interpreter.sites), *provider_sites}
    names = {entry.removesuffix(".py") for entry in entries(path)}
    has_own_record = any(dist.site == site and dist.name in PROVIDERS for dist in distributions)
    if "__init__" not in names or not (has_own_record or names.issuperset(_PARTS)):
        return Package(path, is_whole=False, is_installed=site in sites)

    stated = re.search(r"""^__version__ *= *['"](.*)['"]""", read_text(os.path.join(path, "__init__.py")), re.MULTILINE)
    backends = os.path.join(path, "backends")
    torch = interpreter.modules["torch"]
    return Package(
        path,
        is_whole=True,
        is_installed=site in sites,
        version=version_in(stated[1]) if stated else None,
        backends=tuple(name for name in entries(backends) if _is_backend(os.path.join(backends, name))),
        missing_names=tuple(missing_names(torch, path)) if torch else (),
    )


def _is_backend(folder: str) -> bool:
    return any(entry.endswith(".py") for entry in entries(folder))
