"""Reads installed distributions from their metadata folders.

`importlib.metadata` parses each one's whole README and makes an object of every file, which would take
longer than the rest of `env --quick`.
"""

import contextlib
import csv
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from .facts import Installer

_METADATA_FOLDER = re.compile(r"([^-]+|.+?(?=-\d))(?:-([^-]+).*)?\.(?:dist|egg)-info")


def read_text(path: str) -> str:
    """Return a file's text, or "" if it is missing or unreadable, as any file may be in a broken environment."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def entries(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


@dataclass(frozen=True)
class Distribution:
    name: str
    site: str
    folder: str
    version_in_name: str

    @cached_property
    def _headers(self) -> str:
        return (self._read("METADATA") or self._read("PKG-INFO")).partition("\n\n")[0]

    @property
    def version(self) -> str:
        stated = re.search(r"^Version: *(\S+)", self._headers, re.MULTILINE)
        return stated[1] if stated else self.version_in_name

    @property
    def installer(self) -> Installer | None:
        with contextlib.suppress(ValueError):
            return Installer(self._read("INSTALLER").strip())
        return None

    @property
    def top_level(self) -> list[str]:
        return [name for name in self._read("top_level.txt").split() if name.isidentifier()]

    @property
    def editable_project(self) -> str | None:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            origin = json.loads(self._read("direct_url.json"))
            if origin["dir_info"]["editable"]:
                return unquote(urlsplit(origin["url"]).path)
        return None

    def requirements(self) -> Iterator[Requirement]:
        """Yield the distribution's requirements, leaving out those of its extras."""
        for text in re.findall(r"^Requires-Dist: *(.*)", self._headers, re.MULTILINE):
            if not re.search(r"\bextra *==", text):
                with contextlib.suppress(InvalidRequirement):
                    yield Requirement(text)

    def files(self, containing: str) -> dict[str, str]:
        """Return the recorded hash of each file whose RECORD row holds the text, by its path below `site`."""
        record = self._read("RECORD")
        if containing not in record:
            return {}
        rows = csv.reader(line for line in record.splitlines() if containing in line)
        return {row[0].replace("\\", "/"): "".join(row[1:2]) for row in rows}

    def _read(self, name: str) -> str:
        return read_text(os.path.join(self.folder, name))


def installed(path: Iterable[str]) -> list[Distribution]:
    """Return the installed distributions in the order of `sys.path`, including those that an earlier one hides."""
    found = []
    for site in dict.fromkeys(map(os.path.realpath, path)):  # lib64 is a link to lib
        for entry in entries(site):
            # pip renames what it is removing to `~riton`, and ignores what an interrupted run left so.
            if (match := _METADATA_FOLDER.fullmatch(entry)) and not entry.startswith("~"):
                found.append(Distribution(canonicalize_name(match[1]), site, os.path.join(site, entry), match[2] or ""))
    return found
