"""The line at which code scanning shows a finding that is in no file. GitHub refuses a report with such a result."""

import re
from collections.abc import Iterator
from pathlib import Path

from ..engine.source_files import source_file
from ..model.report import Finding, Location, Result

_PROJECT_FILES = ("pyproject.toml", "requirements.txt", "environment.yml", "setup.py", "setup.cfg", "README.md")


def is_in_a_file(place: Location) -> bool:
    """Code that `exec` ran has a name such as `<string>` in place of a file."""
    return bool(place.file) and not place.file.startswith("<")


def anchor(result: Result, finding: Finding, start: Path) -> Location:
    """Return the nearest place in a file: the finding's own, its caller, its test, its target or the project's."""
    return next(_candidates(result, finding, start), Location(_PROJECT_FILES[0], 1, ""))


def _candidates(result: Result, finding: Finding, start: Path) -> Iterator[Location]:
    yield from (place for place in (finding.location, *reversed(finding.call_path)) if place and is_in_a_file(place))
    # The target of `env` is an interpreter or a listing, and only a listing can be part of the project.
    for name in (*finding.tests, result.target, *_PROJECT_FILES):
        file, _, inner = name.partition(":")
        if (file.endswith(".py") or _is_listing(file)) and _is_file(start / file):
            yield Location(file, _definition_line(start / file, inner), "")


def _is_listing(file: str) -> bool:
    return not Path(file).is_absolute() and not Path(file).name.startswith("python")


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a target's name may be too long for a file's
        return False


def _definition_line(path: Path, qualified_name: str) -> int:
    name = re.split(r"[:.]", qualified_name.partition("[")[0])[-1]
    source = source_file(str(path)) if name else None
    found = source and re.search(rf"\b(?:def|class) +{re.escape(name)}\b", source.text)
    return found.string.count("\n", 0, found.start()) + 1 if found else 1
