"""Decodes and cleans up text that people have saved or pasted."""

import html
import io
import re
from collections.abc import Generator

from ..model.errors import UsageError
from ..model.files import encoding_of, require_within

_CHUNK = 2**20
_NOT_TEXT = {
    (b"\x1f\x8b", b"\xfd7zXZ", b"BZh9", b"\x28\xb5\x2f\xfd", b"PK\x03\x04"): "is compressed; unpack it first",
    (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"%PDF"): "is a picture or a PDF; paste the text itself",
    (b"\x7fELF",): "is a program, not text",
}
# Colour codes, also where copying lost the escape character or spelled it out.
_ESCAPE = re.compile(
    r"\x1b\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|(?:\^\[|\\(?:x1b|033|u001b)|␛)?\[[0-9;]+[mM]"
)
_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_PREFIX = re.compile(
    rf"""(?: \s* (?:
        [>│┃|]                                          # a quotation, or the side of a box
      | \[ [^\[\]]{{1,90}} \] :?                        # [rank0]:  [0/0]  [core.py:708]
      | \( [^()]{{0,60}} pid=[^()]{{1,60}} \)           # (Worker pid=812)
      | [VDIWEF]\d{{4}} \ {_TIME} \ [^\]]{{1,200}} \]   # W0312 14:07:31.552 2291 file.py:12]
      | (?:\d{{2,4}}[-/]){{1,2}}\d{{2,4}} [T\ ] {_TIME} (?:Z|[+-]\d\d:?\d\d)? :?
      | [A-Z]{{3}} \ +\d+ \ {_TIME} \ \S+ \ \S+:        # syslog
      | {_TIME}
      | (?:ERROR|WARNING|WARN|INFO|DEBUG|CRITICAL) (?=\s)
      | [\w.-]{{1,60}}[-_]\d+ \ +\|                     # docker compose
      | \#\d+ \ \d+\.\d+                                # docker build
      | \d{{1,4}}: (?=\s)                               # srun --label
      | E (?=\s)                                        # pytest
    ) ){{1,12}} \ ?""",
    re.VERBOSE | re.IGNORECASE,
)
_LOOKALIKES = {"'": "\u2018\u2019", '"': "\u201c\u201d", " ": "\xa0\u202f\ufffd", "": "\ufeff\u200b"}
"""A no-break space from a file that is not UTF-8 has become U+FFFD."""


def chunks(stream: io.BufferedReader, name: str, limit: int) -> Generator[str, None, None]:
    """Yield the text in pieces of bounded size, with line feeds for line ends and no colour codes."""
    head = stream.peek(4)
    for marks, complaint in _NOT_TEXT.items():
        if head.startswith(marks):
            raise UsageError(f"{name} {complaint}.")
    text = io.TextIOWrapper(stream, encoding_of(head), errors="replace")
    size = 0
    try:
        while chunk := text.read(_CHUNK):
            chunk += text.readline(_CHUNK)
            require_within(size := size + len(chunk), name, limit)
            # This also reads UTF-16 that has no mark, or that PowerShell appended to other text.
            chunk = chunk.replace("\n\0\n", "\n").replace("\0", "")
            for plain, lookalikes in _LOOKALIKES.items():
                for lookalike in lookalikes:
                    chunk = chunk.replace(lookalike, plain)
            yield _ESCAPE.sub("", chunk) if "\x1b" in chunk else chunk
    finally:
        text.detach()


def split_prefix(line: str) -> tuple[str, str]:
    """Return the prefix that a logger, a launcher or a quotation added, and the line as it was printed."""
    if "[" in line:
        line = _ESCAPE.sub("", line)
    if "&" in line:
        line = re.sub(
            r"&(?:gt|lt|amp|quot|nbsp|#39|#x27);", lambda match: html.unescape(match[0].lower()), line, flags=re.I
        )
    prefix = _PREFIX.match(line)
    end = prefix.end() if prefix else 0
    return line[:end], line[end:].rstrip(" \t│┃")
