"""Keeps the findings that a project already knows of, so that only new ones fail."""

import dataclasses
import functools
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..model.errors import UsageError
from ..model.files import require_writable
from ..model.report import BaselineEntry, BaselineUse, Finding, Report, Result, Scope, Severity
from ..rules import correctness
from . import baseline_file
from .config import project_folder
from .policy import Policy
from .source_files import canonical, source_file

_INSTALLED = "site-packages/"
_MOST_SEEN_IN = 5
"""This limits `seen_in`, so that a cause which a thousand tests meet does not add a thousand lines."""
Key = tuple[str, str, str, int, str]


class Baseline:
    def __init__(self, path: Path, start: Path, arguments: Sequence[str], *, updating: bool) -> None:
        """Read the baseline. Findings' paths are relative to `start`, and `arguments` are a watched program's."""
        # Other arguments take other paths. They may hold secrets, and the file gets committed.
        self._variant = f":{zlib.crc32(json.dumps(list(arguments)).encode()) % 2**16:04x}" if arguments else ""
        self._path, self._start, self._updating = path, start, updating
        self._project = project_folder(start)
        self._entries = self._read()

    @classmethod
    def opened(
        cls, path: Path | None, start: Path, arguments: Sequence[str] = (), *, updating: bool, prefix: str = "--"
    ) -> "Baseline | None":
        if path is None:
            if updating:
                raise UsageError(
                    f"{prefix}update-baseline needs {prefix}baseline FILE, or `baseline` in [tool.compilecheck]."
                )
            return None
        if updating:
            require_writable(path, f"{prefix}baseline")
        elif not path.exists():
            raise UsageError(f"there is no baseline `{path}`. {prefix}update-baseline writes one.")
        return cls(path, start, arguments, updating=updating)

    def knows(self, finding: Finding) -> bool:
        if self._updating:
            return True
        entry = self._entries.get(_key(self._entry(finding, ())))
        return entry is not None and entry.severity.reaches(finding.severity)

    def settled(self, report: Report, policy: Policy, tests_run: Iterable[str] = ()) -> Report:
        """Return the report without its known findings, and write the file if it is being updated."""
        if not self._updating:
            return self._settled(report, policy, tests_run)
        with baseline_file.locked(self._path):
            self._entries = self._read()  # another update may have finished since this run began
            return self._settled(report, policy, tests_run)

    def _read(self) -> dict[Key, BaselineEntry]:
        return _by_key(baseline_file.read(self._path) if self._path.exists() else ())

    def _settled(self, report: Report, policy: Policy, tests_run: Iterable[str]) -> Report:
        tests = set(map(self._check_name, tests_run))

        @functools.cache
        def checked(rule: str) -> set[str]:
            targets = (result.target for result in report.results if _would_find(result, rule))
            return tests | {self._check_name(target + self._variant) for target in targets}

        seen = _by_key(self._entries_in(report))
        standing = [
            left
            for entry in self._entries.values()
            if (left := entry if entry.rule in policy.ignored else self._not_disproved(entry, checked(entry.rule)))
        ]
        current = _by_key((*seen.values(), *standing))
        stale = tuple(entry for key, entry in self._entries.items() if key not in current)
        if self._updating:
            baseline_file.write(self._path, current.values())

        def is_known(finding: Finding) -> bool:
            return finding.severity is not Severity.NOTE and self.knows(finding)

        known = sum(is_known(finding) for result in report.results for finding in result.findings)
        added = len(current.keys() - self._entries.keys()) if self._updating else 0
        use = BaselineUse(os.path.relpath(self._path), known, stale, self._updating, added)
        results = tuple(policy.without(result, is_known) for result in report.results)
        return dataclasses.replace(report, results=results, baseline=use)

    def _entries_in(self, report: Report) -> Iterator[BaselineEntry]:
        for result in report.results:
            for finding in result.findings:
                if finding.severity is not Severity.NOTE:
                    yield self._entry(finding, finding.tests or (result.target + self._variant,))

    def _entry(self, finding: Finding, checks: Iterable[str]) -> BaselineEntry:
        file, function, code, copy = "", "", finding.message, 0
        if place := finding.location:
            file, function, code = self._portable(place.file), place.function, place.source.strip()
            if source := source_file(str(self._start / place.file)):
                code, copy = source.code_at(place.line), source.earlier_copies(place.line)
        seen_in = tuple(map(self._check_name, checks))
        return BaselineEntry(file, function, code, copy, finding.rule, finding.severity, seen_in)

    def _portable(self, file: str) -> str:
        path = self._start / file
        if installed := re.fullmatch(r".*/(?:site|dist)-packages/(.*)", path.as_posix()):
            return _INSTALLED + installed[1]
        return file if file.startswith("<") else Path(os.path.relpath(path, self._project)).as_posix()

    def _check_name(self, name: str) -> str:
        """Return a name for a target, a test or a script that is the same in any checkout."""
        file, rest = _split(name)
        return self._portable(file) + rest if file else name

    def _not_disproved(self, entry: BaselineEntry, checked: set[str]) -> BaselineEntry | None:
        """Return the entry with only the checks that this run says nothing about, since it may be a partial run."""
        if _is_in_project(entry.file):
            source = source_file(str(self._project / entry.file))
            if source is None or not source.lines_with(entry.code):
                return None
        not_run = tuple(name for name in entry.seen_in if name not in checked and self._still_exists(name))
        return dataclasses.replace(entry, seen_in=not_run) if not_run else None

    def _still_exists(self, check: str) -> bool:
        file, rest = _split(check)
        if not _is_in_project(file):
            return True
        source = source_file(str(self._project / file))
        return source is not None and (not rest.startswith("::") or self._may_be_test(rest, source.text))

    @staticmethod
    def _may_be_test(name: str, text: str) -> bool:
        """Return whether the file may hold the test. A method may be inherited, so only its class is looked for."""
        outermost = re.split(r"::|\[|@", name)[1]
        return re.search(rf"\b{re.escape(outermost)}\b", text) is not None


def _would_find(result: Result, rule: str) -> bool:
    """Return whether a finding of this rule would have shown in the result."""
    skipped = {gap.scope for gap in result.not_checked}
    if Scope.AUDIT in skipped and any(rule == audited.id for audited in correctness.RULES):
        return False
    if Scope.GPU in skipped and rule == correctness.wrong_stream.RULE.id:
        return False
    return result.problem is None and Scope.EVERYTHING not in skipped


def _is_in_project(file: str) -> bool:
    return bool(file) and not file.startswith((_INSTALLED, "<"))


def _split(name: str) -> tuple[str, str]:
    match = re.fullmatch(r"(.*?\.py)(:.*|)", name, re.DOTALL)
    return (match[1], match[2]) if match else ("", name)


def _key(entry: BaselineEntry) -> Key:
    return entry.file, entry.function, canonical(entry.code), entry.copy, entry.rule


def _by_key(entries: Iterable[BaselineEntry]) -> dict[Key, BaselineEntry]:
    merged: dict[Key, BaselineEntry] = {}
    for entry in entries:
        earlier = merged.get(_key(entry), entry)
        gravest = earlier if earlier.severity.reaches(entry.severity) else entry
        seen_in = sorted({*earlier.seen_in, *entry.seen_in})[:_MOST_SEEN_IN]
        merged[_key(entry)] = dataclasses.replace(gravest, seen_in=tuple(seen_in))
    return merged
