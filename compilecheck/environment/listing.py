"""Parses the packages in a pasted `pip freeze`, `pip list`, `conda list` or the like."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from urllib.parse import unquote

from packaging.utils import canonicalize_name
from packaging.version import Version

from ..model.errors import UsageError
from .builds import version_in
from .pasted import split_prefix

_LONGEST_ROW = 1000
_NAME, _VERSION = r"(?P<name>[a-z][\w.-]*)", r"v?(?P<version>\d+\.\d[\w.+!]*?)"
_LOCATION = r"(?:[/~]|[a-z]:\\).*"
_ROWS = tuple(
    re.compile(pattern)
    for pattern in (
        rf"(?:[\w./-]+::)?{_NAME}(?:\[[\w,-]*\])? ?={{1,3}} ?{_VERSION}(?:=(?P<build>\S+))?(?: ?[;\\(].*| --hash.*)?",
        rf"{_NAME}(?: version)?(?: ?[:,;] ?| ){_VERSION}(?: {_LOCATION}| \(.*\))?",
        rf"{_NAME} {_VERSION} (?P<build>\d+|\S*_\S*|py\d+|pypi|dev|h[0-9a-f]{{7}})(?: (?P<channel>\S+))?",
        rf"{_NAME} {_VERSION} {_LOCATION}",
        rf"{_NAME} ?@ ?\S*/[\w.]+-{_VERSION}-(?P<build>[^/\s]+)\.whl\S*(?: .*)?",
        rf"(?:https?|file)://\S*/{_NAME}-{_VERSION}-(?P<build>[^-/\s]+)\.(?:conda|tar\.bz2)\S*",
    )
)
_IN_JSON = re.compile(r"\{[^{}]{0,2000}\}")
_JSON_FIELD = re.compile(r'"(name|version|build_string)": ?"([^"]{1,100})"')
_SHOWN = re.compile(r"^name: (?P<name>[\w.-]+)\n+version: (?P<version>\S+)", re.MULTILINE)
_IN_PROSE = re.compile(r"(?<![\w/.-])([a-z][a-z-]{0,30}?)(?: version)?(?:==|: | |-)v?(\d+\.\d[\w.+]{0,80}(?<!\.))")
_DECORATION = re.compile(r"^(?:[-*+•] |\d+[.)] |[├└─│ ]+)+|[`|\"]|\*\*|</?\w{1,10} ?/?>|\s#.*")
_OTHER_NAMES = {"pytorch": "torch"}


@dataclass(frozen=True)
class Row:
    name: str
    version: Version
    line: int
    build: str = ""
    """This is conda's build string, or a wheel's tags."""
    by_conda: bool = False
    by_pip: bool = True
    """pip listed the package. pip reads the files themselves, whereas conda goes by its own records."""


@dataclass(frozen=True)
class Line:
    number: int
    prefix: str
    text: str
    """The text is in lower case, with single spaces."""


def tidy(text: str) -> list[Line]:
    pieces = ((number, *split_prefix(line)) for number, line in enumerate(text.lower().split("\n"), 1) if line)
    return [Line(number, prefix, " ".join(line.split())) for number, prefix, line in pieces]


class Listing:
    def __init__(self, lines: Sequence[Line]) -> None:
        # uv reports a change as `- old` and `+ new`, where other lists have only bullets.
        if any(line.text.startswith("+ ") and "==" in line.text for line in lines):
            lines = [line for line in lines if not line.text.startswith("- ")]
        rows = [*filter(None, map(_row, lines)), *_records(lines)]
        if not any(row.name == "torch" for row in rows):
            named = {row.name for row in rows}
            rows += (row for row in _mentions(lines) if row.name not in named)
        self._rows: dict[str, list[Row]] = {}
        for row in rows:
            self._rows.setdefault(row.name, []).append(row)

    @property
    def names(self) -> Sequence[str]:
        return list(self._rows)

    @property
    def rows(self) -> list[Row]:
        """Return the first row of each package."""
        return [rows[0] for rows in self._rows.values()]

    def find(self, name: str) -> Row | None:
        rows = self._rows.get(name, [])
        current = [row for row in rows if row.by_pip] or [row for row in rows if not row.by_conda] or rows
        for row in current[1:]:
            if row.version.release != current[0].version.release:
                raise UsageError(
                    f"the listing has both {name} {current[0].version} (line {current[0].line}) and {row.version} "
                    f"(line {row.line}). Keep the lines of one environment."
                )
        if not current:
            return None
        fullest = max(current, key=lambda row: len(str(row.version)))
        same = [row for row in rows if row.version.release == fullest.version.release]
        build = next((row.build for row in same if row.build), "")
        return replace(fullest, build=build, by_conda=any(row.by_conda for row in same))


def _row(line: Line) -> Row | None:
    if len(line.text) > _LONGEST_ROW:
        return None
    text = " ".join(_DECORATION.sub(" ", unquote(line.text).replace("\\_", "_")).split()).rstrip(",. ")
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _ROWS)), None)
    if match is None:
        return None
    build = match.groupdict().get("build") or ""
    by_conda = bool(build) and ".whl" not in text and not build.startswith(("pypi", "dev"))
    row = _made(match["name"], match["version"], line.number)
    return row and replace(row, build=build, by_conda=by_conda, by_pip=not by_conda and "[conda]" not in line.prefix)


def _records(lines: Sequence[Line]) -> Iterator[Row]:
    """Yield the rows of pip's and conda's JSON and of `pip show`, which spread a package over several lines."""
    text = "\n".join(line.text for line in lines)
    for pattern in (_IN_JSON, _SHOWN):
        index, counted = 0, 0
        for match in pattern.finditer(text):
            index, counted = index + text.count("\n", counted, match.start()), match.start()
            fields = match.groupdict() or dict(_JSON_FIELD.findall(match[0]))
            if row := _made(fields.get("name", ""), fields.get("version", ""), lines[index].number):
                build = fields.get("build_string", "")
                by_conda = bool(build) and not build.startswith(("pypi", "dev"))
                yield replace(row, build=build, by_conda=by_conda, by_pip=not by_conda)


def _mentions(lines: Sequence[Line]) -> Iterator[Row]:
    """Yield the packages named in a sentence, or in pip's "Successfully installed", for text that has no listing."""
    installs = [line for line in lines if line.text.startswith("successfully installed")]
    for line in installs or lines:
        if not re.search(r"\b(pip3?|conda|mamba) install\b", line.text):
            yield from filter(
                None, (_made(name, version, line.number) for name, version in _IN_PROSE.findall(line.text))
            )


def _made(name: str, version: str, line: int) -> Row | None:
    name, parsed = canonicalize_name(name), version_in(version)
    return Row(_OTHER_NAMES.get(name, name), parsed, line) if name and parsed else None
