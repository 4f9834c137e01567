"""Judging pasted text in this process, and the ways that people save it."""

import io

from compilecheck.commands.env import judge_listing
from compilecheck.commands.explain import diagnose
from compilecheck.environment.pasted import chunks
from compilecheck.settings.policy import Policy


def prefixed(prefix):
    return lambda text: "".join(prefix + line for line in text.splitlines(keepends=True))


SPELLINGS = {
    "as it is": lambda text: text,
    "upper case": str.upper,
    "lower case": str.lower,
    "quoted": prefixed("> "),
    "quoted twice": prefixed("> > "),
    "indented": prefixed("    "),
    "timestamped": prefixed("2026-11-04T10:02:19.1234567Z "),
    "by a rank": prefixed("[rank3]: "),
    "coloured": lambda text: "".join(f"\x1b[1;31m{line}\x1b[0m\n" for line in text.splitlines()),
    "double-spaced": lambda text: text.replace("\n", "\n\n"),
    "with trailing spaces": lambda text: text.replace("\n", "  \n"),
    "with no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "in a bug report": lambda text: f"Hi! It worked with torch 2.3.0 and triton 2.3.0.\n\n```\n{text}\n```\nThanks\n",
}
ENCODINGS = {
    "UTF-8": lambda text: text.encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 BE": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-16 without a mark": lambda text: text.replace("\n", "\r\n").encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "Windows-1252": lambda text: text.encode("cp1252", "replace"),
}


def every_way(text):
    yield from ((name, spell(text).encode()) for name, spell in SPELLINGS.items())
    yield from ((name, encode(text)) for name, encode in ENCODINGS.items())


def read(content):
    content = content.encode() if isinstance(content, str) else content
    return chunks(io.BufferedReader(io.BytesIO(content)), "the paste", 2**30)


def log_result(content):
    return diagnose(read(content), "the paste", Policy()).results[0]


def listing_result(content):
    return judge_listing(read(content), "the paste", Policy()).results[0]


def alarms(result):
    return {finding.rule for finding in result.findings if finding.severity != "note"}


def rules_in_log(content):
    return alarms(log_result(content))
