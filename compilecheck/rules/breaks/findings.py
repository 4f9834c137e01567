"""Turns the graph breaks that were seen into findings."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ...model.breaks import ErrorKind, TraceStart
from ...model.code import Frame, Owner
from ...model.events import (
    BreakSeen,
    BreaksSearched,
    Compiled,
    Event,
    FrameSkipped,
    TargetLoaded,
    adapted_packages,
    each,
    last,
)
from ...model.report import Boundary, Change, Finding, InnerCause, Location, Severity
from ..paths import call_path, location_in
from . import (
    compiler_disable,
    ctypes_,
    data_dependent,
    data_pointer,
    library_calls,
    native_call,
    needs_gpu,
    other_break,
    training,
)
from .boundaries import Boundaries, Cause
from .classify import classify, is_trustworthy
from .kind import BreakKind
from .library_calls import LibraryCall
from .remedies import goes_with, needs_library_edit, remedy
from .site import Site

_WARM_UP = "Call it once uncompiled before you compile it."
ADVICE = {
    "flydsl": (
        "Build the kernel once with `flyc.compile`, outside the compiled code, and call its result from the op. "
        "That result takes positional arguments only, the stream included, and writes into its outputs."
    ),
    "ninetoothed": (
        "A kernel that `ninetoothed.make` built beforehand is an ordinary Triton launch, "
        "which torch captures on a GPU with no custom op."
    ),
    "numba": "Convert with `.numpy()` inside the op too, so that only tensors cross its boundary.",
    "cupy": "Inside the op, launch on torch's current stream, through `cupy.cuda.ExternalStream`.",
}


def findings(events: Sequence[Event]) -> list[Finding]:
    sites = [Site(event.found) for event in each(events, BreakSeen)]
    classified = [(site, kind) for site in sites if is_trustworthy(site, kind := classify(site))]
    by_line: dict[object, list[Cause]] = defaultdict(list)
    for site, kind in classified:
        by_line[site.frame and _line(site.frame)].append((site, kind))
    causes = [cause for on_line in by_line.values() for cause in on_line if not _is_redundant(cause, on_line)]

    writer = _Writer(causes, events)
    distinct: dict[object, Cause] = {}
    for site, kind in sorted(causes, key=_launches_first):
        inner = _culprit(site) if writer.library_call(site) else None
        place = site.frame and _line(site.frame), inner and _line(inner)
        distinct.setdefault((kind.rule.id, place, site.library), (site, kind))
    in_order = sorted(distinct.values(), key=lambda cause: _reading_order(*cause))
    return _with_backwards_placed([writer.finding(*cause) for cause in in_order], events) + [
        other_break.for_skipped_frame(skipped) for skipped in each(events, FrameSkipped)
    ]


def _with_backwards_placed(found: list[Finding], events: Sequence[Event]) -> list[Finding]:
    """Put a library's break that no line of the user's leads to at the call of its kernel, or else at the target."""
    loaded = last(events, TargetLoaded)
    target = location_in((), loaded.definition if loaded else None)

    def placed(finding: Finding) -> Finding:
        if finding.location or not finding.adapt:
            return finding
        calls = [other for other in found if other.location and other.adapt == finding.adapt]
        calls.sort(key=lambda other: other.causes[0].kernel != finding.causes[0].kernel)
        return dataclasses.replace(finding, location=calls[0].location if calls else target)

    return list(map(placed, found))


def _culprit(site: Site) -> Frame | None:
    return next((frame for frame in reversed(site.below) if frame.owner.can_be_blamed), None)


def _line(frame: Frame) -> tuple[str, int]:
    return frame.file, frame.line


def _reading_order(site: Site, kind: BreakKind) -> tuple[bool, list[float], bool]:
    """Return a sort key that follows the target's lines into each call. A backward starts elsewhere, and sorts last."""
    frames = [frame for frame in site.above if frame.owner is Owner.USER]
    # What a line calls runs before the line's own operation, except for the body of a disabled function.
    lines = [*(frame.line for frame in frames), 0 if kind is compiler_disable.KIND else math.inf]
    only_converts = bool(not site.is_direct and site.callee and site.callee.library == "numpy")
    return site.is_in_backward, lines, only_converts


def _launches_first(cause: Cause) -> tuple[bool, int]:
    site, kind = cause
    is_the_launch = kind.launches(site) and bool(site.callee and not site.callee.is_class)
    return not is_the_launch, list(TraceStart).index(site.found.trace_start)


def _is_redundant(cause: Cause, on_line: list[Cause]) -> bool:
    """Return whether another cause on the same line already explains this graph break."""
    site, kind = cause
    others = {other for _, other in on_line if other is not kind}
    if needs_gpu.KIND in others and any(frame.package == "triton" for frame in site.below):
        return True
    if kind not in training.KINDS and others.intersection(training.KINDS) and site.below:
        return True
    if kind is data_pointer.KIND:
        return bool(others & {ctypes_.KIND, native_call.KIND})
    return (
        kind is other_break.KIND
        and site.found.trace_start is not TraceStart.ENTRY
        and not site.is_direct
        and bool(others)
    )


def _is_incidental(site: Site, kind: BreakKind, boundary: Boundary | None) -> bool:
    """Return whether the fix for an earlier cause removes this break too, as for parsing what a process printed."""
    follows_another = kind is other_break.KIND and site.found.trace_start is not TraceStart.ENTRY
    return follows_another and boundary is not None and goes_with(site, kind, boundary)


class _Writer:
    def __init__(self, causes: Sequence[Cause], events: Sequence[Event]) -> None:
        surveys, self._adapted = each(events, BreaksSearched), adapted_packages(events)
        functions = [function for survey in surveys for function in survey.functions]
        self._facts = Boundaries((), functions).facts
        self._boundaries = Boundaries([cause for cause in causes if not self.library_call(cause[0])], functions)
        self._passes = [{(visit.file, visit.line): visit.count for visit in survey.visits} for survey in surveys]
        self._breaks_when_warm = any(event.warm for event in each(events, BreakSeen))
        self._is_watched = bool(each(events, Compiled))
        self._abandoned = {
            site.frame and _line(site.frame): site.found.abandons for site, _ in causes if site.found.abandons
        }
        self._has_named_cause = any(kind is not other_break.KIND for _, kind in causes)
        disabled = (site.disabled for site, kind in causes if kind is compiler_disable.KIND)
        self._disabled = {(frame.file, frame.definition_line) for frame in disabled if frame}

    def library_call(self, site: Site) -> LibraryCall | None:
        call = library_calls.library_call(site, self._facts)
        is_refused = site.found.error_kind is ErrorKind.NOT_ADAPTABLE
        return None if is_refused or call is None or call.package in self._adapted else call

    def finding(self, site: Site, kind: BreakKind) -> Finding:
        finding = self._finding(site, kind)
        if not (call := self.library_call(site)):
            return finding
        culprit = _culprit(site)
        what = f"{_spelling(culprit)} {kind.describe(site)}" if culprit else f"it {kind.describe(site)}"
        kernel = f"{'the backward of ' * site.is_in_backward}`{call.kernel}`"
        runs = "is" if site.subject == kernel else f"runs {kernel}"
        return dataclasses.replace(
            finding,
            severity=kind.rule.severity,
            message=f"{site.subject} {runs} in {call.package}, where {what}",
            remedy=library_calls.remedy(call.package),
            library=call.package,
            boundary=None,
            notes=(),
            adapt=call.package,
            causes=(InnerCause(kind.rule.id, what, Location.of(culprit) if culprit else None, call.kernel),),
        )

    def _finding(self, site: Site, kind: BreakKind) -> Finding:
        boundary = self._boundaries.of(site, kind)
        if boundary and boundary.action is Change.WRAP_PART and not goes_with(site, kind, boundary):
            boundary = None
        function = self._boundaries.facts_at(boundary.file, boundary.line) if boundary else None
        return Finding(
            rule=kind.rule.id,
            severity=Severity.NOTE if _is_incidental(site, kind, boundary) else kind.rule.severity,
            message=_message(site, kind),
            remedy=_WARM_UP
            if self._is_fixed_by_warm_up(site, kind, boundary)
            else remedy(site, kind, boundary, function),
            location=Location.of(site.frame) if site.frame else None,
            library=site.library,
            boundary=boundary,
            call_path=call_path(site.found.stack),
            count=max([1, *self._visits(site)]),
            notes=tuple(self._notes(site, kind)),
            dynamo_id=site.found.dynamo_id,
            torch_error=site.found.error,
        )

    def _visits(self, site: Site) -> list[int]:
        """Return how often the line ran in each pass over the example calls."""
        return [counts.get(_line(site.frame), 0) for counts in self._passes] if site.frame else []

    def _is_first_call_only(self, site: Site) -> bool:
        visits = self._visits(site)
        return not self._breaks_when_warm or bool(len(visits) > 1 and visits[0] and not visits[-1])

    def _is_fixed_by_warm_up(self, site: Site, kind: BreakKind, boundary: Boundary | None) -> bool:
        return boundary is None and needs_library_edit(site, kind) and self._is_first_call_only(site)

    def _notes(self, site: Site, kind: BreakKind) -> Iterator[str]:
        if site.found.error_kind is ErrorKind.NOT_ADAPTABLE:
            yield site.found.explanation
        elif kind is other_break.KIND:
            identifier = f" ({site.found.dynamo_id})" if site.found.dynamo_id else ""
            yield f"Dynamo says{identifier}: {site.found.explanation}"
            if self._has_named_cause and self._is_watched:  # the breaks of a real compile, each in a frame cut short
                yield "An earlier break can cause this one. Fix the others first."
        cached = [frame for frame in site.found.stack if self._boundaries.facts(frame).cached]
        if cached:
            yield f"`lru_cache` on `{cached[0].function}` does not help: Dynamo traces through the cache."
        elif kind not in training.KINDS and self._is_first_call_only(site):
            yield "This runs on the first call only, so an uncompiled call before compiling hides it."
        if part := self._abandoned.get(site.frame and _line(site.frame)):
            yield f"Dynamo cannot resume here, so {part} runs uncompiled, and may hide more breaks."
        if kind is data_dependent.KIND and self._is_watched and site.found.needs_capture_setting:
            yield data_dependent.CAPTURING
        if site.library in ADVICE:
            yield ADVICE[site.library]
        for frame in site.above:
            if (frame.file, frame.definition_line) in self._disabled:
                yield f"`torch.compiler.disable` on `{frame.function}` does not help: it is a break itself."


def _message(site: Site, kind: BreakKind) -> str:
    if site.is_direct or not site.library or site.library in kind.calls or kind is needs_gpu.KIND:
        return f"{site.subject} {kind.describe(site)}"
    culprit = _culprit(site)
    assert culprit
    return f"{site.subject} runs code in {site.library}, where {_spelling(culprit)} {kind.describe(site)}"


def _spelling(frame: Frame) -> str:
    return f"`{frame.callee}`" if frame.callee and len(frame.callee) <= 40 else f"`{frame.function}`"
