"""Chooses the function to wrap or hoist for each graph break."""

from collections.abc import Iterable, Sequence

from ...model.breaks import Function
from ...model.code import Frame, Owner
from ...model.report import Boundary, Change
from . import compiler_disable, missing_fake, needs_gpu, training
from .kind import BreakKind
from .site import Site

Cause = tuple[Site, BreakKind]
_NEVER_GROUPED = (needs_gpu.KIND, missing_fake.KIND, *training.KINDS)


class Boundaries:
    """Wraps a launch at the narrowest function that works on tensors, and hoists set-up at the widest that does not.
    Any other graph break inside such a function goes away with it."""

    def __init__(self, causes: Sequence[Cause], functions: Iterable[Function]) -> None:
        self._functions = {(function.file, function.definition_line): function for function in functions}
        self._wrapped: dict[tuple[str, int], Boundary] = {}
        self._launch_lines: set[tuple[str, int]] = set()
        self._hoisted: dict[tuple[str, int], Boundary] = {}
        for site, kind in causes:
            if kind.launches(site) and (holder := self._holder(site)):
                self._wrapped[_key(holder)] = self._to_wrap(holder, site)
                self._launch_lines.add((holder.file, holder.line))
        for site, kind in causes:
            if kind.can_be_hoisted and not self._wrapping(site) and (tail := self._without_tensors(site)):
                self._hoisted[_key(tail[0])] = _boundary(tail[0], Change.HOIST)

    def of(self, site: Site, kind: BreakKind) -> Boundary | None:
        frames = _functions_on(site)
        if kind in _NEVER_GROUPED or not frames:
            return None
        if kind is compiler_disable.KIND:
            return self._wrapped.get(_key(site.disabled)) if site.disabled else None
        hoisted = (self._hoisted[_key(frame)] for frame in frames if _key(frame) in self._hoisted)
        if boundary := self._wrapping(site) or next(hoisted, None):
            return boundary
        if kind.launches(site):
            return _boundary(frames[-1], Change.WRAP_PART)
        return _boundary(frames[-1], Change.HOIST_PART) if kind.can_be_hoisted else None

    def facts(self, frame: Frame) -> Function:
        return self.facts_at(*_key(frame))

    def facts_at(self, file: str, definition_line: int) -> Function:
        return self._functions.get((file, definition_line)) or Function(file, definition_line)

    def _wrapping(self, site: Site) -> Boundary | None:
        frames = _functions_on(site)
        for frame in reversed(frames):
            # Wrapping the target itself would leave nothing to compile, so there only the launch counts.
            is_target = frame is frames[0]
            if _key(frame) in self._wrapped and (not is_target or (frame.file, frame.line) in self._launch_lines):
                return self._wrapped[_key(frame)]
        return None

    def _holder(self, site: Site) -> Frame | None:
        """Return the innermost function that has the tensors, if it could be a custom op."""
        frames, tail = _functions_on(site), self._without_tensors(site)
        if len(frames) == len(tail):
            return None
        holder = frames[-len(tail) - 1]
        if tail and not self.facts(tail[0]).returns_nothing and "data_ptr" not in holder.source:
            return None  # it asks a question, and hands over no tensor
        facts = self.facts(holder)
        return holder if facts.returns_tensors or facts.returns_nothing or holder is frames[0] else None

    def _without_tensors(self, site: Site) -> list[Frame]:
        """Return the innermost functions on the call path that take no tensors, leaving out the target."""
        frames = _functions_on(site)
        start = len(frames)
        while start > 1 and not self.facts(frames[start - 1]).tensors:
            start -= 1
        return frames[start:]

    @staticmethod
    def _to_wrap(holder: Frame, site: Site) -> Boundary:
        is_plain_function = holder.function.isidentifier() and holder is not _functions_on(site)[0]
        return _boundary(holder, Change.WRAP if is_plain_function else Change.WRAP_PART)


def _functions_on(site: Site) -> list[Frame]:
    users = [frame for frame in site.above if frame.owner is Owner.USER]
    return [frame for frame in users if not frame.function.endswith(">")] or users[:1]


def _key(frame: Frame) -> tuple[str, int]:
    return frame.file, frame.definition_line


def _boundary(frame: Frame, action: Change) -> Boundary:
    return Boundary(frame.file, frame.definition_line, frame.function, action)
