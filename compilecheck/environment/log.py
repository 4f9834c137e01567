"""Finds the few lines that matter in a log of any size."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

from ..model.code import LONGEST_SOURCE_LINE, Frame, Owner
from .pasted import split_prefix

LARGEST_LOG = 2**32
_CONTEXT = 2**16
"""A line's traceback is looked for within this many bytes before or after it."""
_REACH = 1500
"""Of a very long line, only this many bytes are read on each side of a cue."""
_PROCESS_LABEL = re.compile(r"rank ?\d+|pid=\d+|default\d+|^\s*\d+:", re.IGNORECASE)
_CODE = re.compile(r"""\s{3,}(?:[frb]?["'#]|(?:if|elif|return|with|print|warnings\.|log\w*\.)\b|[\w.]+ \+?= )""", re.I)
_RAISES = re.compile(r"""(?:^|\s)(?:raise [\w.]+\(|assert .*["'])""", re.IGNORECASE)
_FRAME = re.compile(
    r"""File "([^"]+)", line (\d{1,9}), in (\S+)|^\s*(?:File )?([^\s"]+\.py):(\d{1,9})[:,]? in (\S+)""", re.IGNORECASE
)
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)")
_STANDARD = re.compile(
    r".*/(?:lib(?:64)?/python3\.\d+t?|python\d*/lib|envs/[^/]+/lib|\w*conda\d?/lib)/(.*)|<frozen (.*)>"
)


class Spot:
    """Holds a line of a log, and gives access to the lines around it."""

    def __init__(self, block: bytes, lowered: bytes, at: int, number: int) -> None:
        self._block, self._lowered, self.number = block, lowered, number
        earliest, latest = max(at - _REACH, 0), min(at + _REACH, len(block))
        self._start = block.rfind(b"\n", earliest, at) + 1 or earliest
        self._end = end if (end := block.find(b"\n", at, latest)) >= 0 else latest
        prefix, self.line = split_prefix(block[self._start : self._end].decode(errors="replace"))
        self._process = _PROCESS_LABEL.findall(prefix)

    def is_source_before(self, column: int) -> bool:
        """Return whether the line is source code, which tracebacks and pytest quote with messages never raised."""
        return bool(_CODE.match(self.line) or _RAISES.search(self.line, 0, column))

    def follows(self, *words: str) -> bool:
        """Return whether any of these words, in lower case, is in the line or the traceback that it ends."""
        earliest = max(self._start - _CONTEXT // 4, 0)
        if all(self._lowered.find(word.rpartition("/")[2].encode(), earliest, self._end) < 0 for word in words):
            return False
        text = "\n".join((*self.traceback, self.line)).lower().replace("\\", "/")
        return any(word in text for word in words)

    def was_raised_in(self, *files: str) -> bool:
        """Return whether the innermost frame that is torch's or triton's lies in one of these files."""
        if not self.follows(*files):
            return False
        paths = (frame.file.lower().replace("\\", "/") for frame in reversed(frames_in(self.traceback)))
        return next((path for path in paths if "torch/" in path or "triton/" in path), "").endswith(files)

    @cached_property
    def traceback(self) -> list[str]:
        lines = []
        for line in self.before():
            if "traceback (most recent call" in line.lower() or _ends_traceback(line):
                break
            lines.append(line)
        return lines[::-1]

    def before(self) -> Iterator[str]:
        """Yield the earlier lines of the same process, nearest first."""
        end, earliest = self._start - 1, max(self._start - _CONTEXT, 0)
        while end > earliest:
            start = self._block.rfind(b"\n", earliest, end) + 1 or earliest
            yield from self._own(start, end)
            end = start - 1

    def after(self) -> Iterator[str]:
        start, latest = self._end + 1, min(self._end + _CONTEXT, len(self._block))
        while start < latest:
            end = end if (end := self._block.find(b"\n", start, latest)) >= 0 else latest
            yield from self._own(start, end)
            start = end + 1

    def _own(self, start: int, end: int) -> Iterator[str]:
        prefix, line = split_prefix(self._block[start : min(end, start + 2 * _REACH)].decode(errors="replace"))
        # What a compiler prints has no prefix, even when its parent's lines do.
        if line.strip() and (not self._process or _PROCESS_LABEL.findall(prefix) in (self._process, [])):
            yield line


def _ends_traceback(line: str) -> bool:
    """Return whether the line ends a traceback. "backend='inductor' raised:" does not: the real exception follows."""
    return bool(re.match(r"[\w.]+(?:error|exception): .*[^:]$", line, re.IGNORECASE))


def spots(chunks: Iterable[str], cues: Collection[str]) -> Iterator[tuple[str, Spot]]:
    """Yield each line that holds a cue in any letter case, in order. The caller may drop cues as it goes."""
    number = 1
    for block, start, end in _overlapping(chunks):
        lowered, counted = block.lower(), start
        for at, cue in sorted((at, sought) for sought in cues for at in _places(lowered, sought.encode(), start, end)):
            if cue in cues:
                number, counted = number + block.count(b"\n", counted, at), at
                yield cue, Spot(block, lowered, at, number)
        number += block.count(b"\n", counted, end)


def _overlapping(chunks: Iterable[str]) -> Iterator[tuple[bytes, int, int]]:
    """Yield overlapping blocks, each with the span that is new and has its context on both sides."""
    block, done = b"", 0
    for chunk in chunks:
        block += chunk.encode(errors="replace")
        end = len(block) - _CONTEXT
        if end > done:
            yield block, done, end
            dropped = max(end - _CONTEXT, 0)
            block, done = block[dropped:], end - dropped
    yield block, done, len(block)


def _places(text: bytes, cue: bytes, start: int, end: int) -> Iterator[int]:
    """Yield the offset of the cue's first occurrence in each line."""
    while (at := text.find(cue, start, end + len(cue) - 1)) >= 0:
        yield at
        start = line_end if (line_end := text.find(b"\n", at, at + _REACH)) >= 0 else at + _REACH


def frames_in(lines: Iterable[str]) -> tuple[Frame, ...]:
    """Return the frames of a traceback as Python, pytest, IPython or rich prints them."""
    lines = list(lines)
    frames = []
    for line, following in zip(lines, [*lines[1:], ""], strict=False):
        if match := _FRAME.search(line):
            file, number, function = filter(None, match.groups())
            is_source = following.startswith("  ") and not _FRAME.search(following)
            source = following.strip()[:LONGEST_SOURCE_LINE] if is_source else ""
            frames.append(frame_at(file, int(number), function.partition("(")[0], source))
    return tuple(frames)


def frame_at(file: str, line: int, function: str, source: str = "") -> Frame:
    path = file.replace("\\", "/").lower()
    match = _INSTALLED.match(path) or _STANDARD.match(path)
    if match is None:
        return Frame(
            file,
            line,
            function,
            Owner.GENERATED if "torchinductor" in path or path[0] == "<" else Owner.USER,
            source=source,
        )
    module = match[match.lastindex or 1].removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    owner = (
        Owner.STDLIB if match.re is _STANDARD else Owner.TORCH if module.partition(".")[0] == "torch" else Owner.LIBRARY
    )
    return Frame(file, line, function, owner, module, source)
