"""Escapes control characters, so that text from users is shown literally."""

import re
import unicodedata

_SUSPECT = re.compile(r"[^\n\x20-\x7e]")
_INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")


def literal(text: str) -> str:
    """Spell out whatever a terminal would obey, hide or fail to encode. Line feeds stay."""
    return _SUSPECT.sub(_spelled_out, text)


def one_line(text: str) -> str:
    return literal(text).replace("\n", "\\n")


def diff_line(line: str) -> str:
    """Escape a line as `literal` does, but keep the tabs and the final carriage return that a patch needs."""
    body = line.removesuffix("\r")
    return "\t".join(map(literal, body.split("\t"))) + line[len(body) :]


def _spelled_out(match: re.Match[str]) -> str:
    if match[0] == "\t":
        return "    "
    return ascii(match[0])[1:-1] if unicodedata.category(match[0]) in _INVISIBLE else match[0]
