"""Marks the findings that `fix` has a change for."""

import dataclasses
import os
from collections.abc import Sequence

from ...model.code import Owner, is_inside
from ...model.events import Event, Imported, RootsFound, last
from ...model.report import Change, Finding, Location, Result
from ...rules.catalog import RULES


class Project:
    """Knows which files `fix` may edit: those around the working directory and the target, unless installed."""

    def __init__(self, events: Sequence[Event]) -> None:
        found, imported = last(events, RootsFound), last(events, Imported)
        assert found
        self._roots, package = found.roots, found.roots.beside or found.roots.start
        while os.path.isfile(os.path.join(package, "__init__.py")) and package != os.path.dirname(package):
            package = os.path.dirname(package)
        self._own = dataclasses.replace(found.roots, checked=(package, *(imported.folders if imported else ())))

    def path_of(self, file: str) -> str:
        return os.path.realpath(os.path.join(self._roots.start, file))

    def holds(self, file: str) -> bool:
        paths = os.path.join(self._roots.start, file), self.path_of(file)
        is_installed = any(is_inside(path, folder) for path in paths for folder in self._roots.installed)
        is_users = self._roots.owner(paths[0]) is Owner.USER and self._own.is_in_project(paths[0])
        return is_users and not is_installed and os.path.isfile(paths[1])

    def lines_to(self, finding: Finding) -> list[Location]:
        """Return the project's own lines that lead to the finding, outermost first."""
        path = list(finding.call_path)
        lines = [(place.file, place.line) for place in path]
        if (place := finding.location) and (place.file, place.line) in lines:
            del path[lines.index((place.file, place.line)) + 1 :]
        elif place:
            path.append(place)
        return [place for place in path if self.holds(place.file)]


def is_wrapped(finding: Finding) -> bool:
    return finding.boundary is not None and finding.boundary.action in (Change.WRAP, Change.WRAP_PART)


def with_fixable_marked(result: Result, events: Sequence[Event]) -> Result:
    if result.problem or not last(events, RootsFound):
        return result
    project = Project(events)

    def marked(finding: Finding) -> Finding:
        goes_with_launch = finding.boundary is not None and finding.boundary.action is Change.WRAP
        has_change = bool(RULES[finding.rule].strategies) or goes_with_launch
        has_change &= finding.op is None or "::" in finding.op  # a kernel that is no op has nothing to declare
        has_change |= finding.adapt is not None or finding.fixable
        if finding.cost:  # its rule knows whether the op could be switched
            has_change = finding.fixable and finding.location is not None and project.holds(finding.location.file)
        return dataclasses.replace(finding, fixable=has_change and bool(project.lines_to(finding)))

    return dataclasses.replace(result, findings=tuple(map(marked, result.findings)))
