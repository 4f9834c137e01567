"""Which findings `fix` has a change for."""

import dataclasses
from collections.abc import Sequence

from ..model.code import Roots
from ..model.events import Event, RootsFound, last
from ..model.report import Change, Finding, Location, Result

LAUNCH_OR_SET_UP = (
    "native-call", "ctypes", "buffer-packing", "source-inspection", "subprocess", "file-io", "lock", "data-pointer",
)  # fmt: skip
CONTRACT = ("missing-fake", "undeclared-mutation", "assumes-contiguous", "fake-mismatch")
OTHERS = ("side-effect", "compiler-disable", "shared-wrapper")


def editable_path(finding: Finding, roots: Roots) -> list[Location]:
    """The lines of the user's own files that lead to the finding, outermost first."""
    path = list(finding.call_path)
    lines = [(place.file, place.line) for place in path]
    if (place := finding.location) and (place.file, place.line) in lines:
        del path[lines.index((place.file, place.line)) + 1 :]
    elif place:
        path.append(place)
    return [place for place in path if roots.is_editable(place.file)]


def is_wrapped(finding: Finding) -> bool:
    return finding.boundary is not None and finding.boundary.action in (Change.WRAP, Change.WRAP_PART)


def with_fixable_marked(result: Result, events: Sequence[Event]) -> Result:
    if not (found := last(events, RootsFound)) or result.problem:
        return result

    def marked(finding: Finding) -> Finding:
        goes_with_launch = finding.boundary is not None and finding.boundary.action is Change.WRAP
        has_change = finding.rule in (*LAUNCH_OR_SET_UP, *CONTRACT, *OTHERS) or goes_with_launch
        return dataclasses.replace(finding, fixable=has_change and bool(editable_path(finding, found.roots)))

    return dataclasses.replace(result, findings=tuple(map(marked, result.findings)))
