"""Declares a rule, and the signs by which it recognises its fault in a log."""

import dataclasses
import enum
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, fields

from ..environment.facts import Environment
from ..environment.log import Spot
from ..model.report import Finding, Severity

_LONGEST_QUOTE = 240


class Family(enum.Enum):
    BREAKS = "Breaks"
    COMPILING = "Compiling"
    CORRECTNESS = "Correctness"
    COST = "Cost"
    ENVIRONMENT = "Environment"


class Strategy(enum.Enum):
    """Names a kind of edit that `fix` can make. `fix` takes findings in the order of their first strategies."""

    ADAPT = enum.auto()
    HOIST = enum.auto()
    ALWAYS_COPY = enum.auto()
    DEFER_LOCK = enum.auto()
    WRAP = enum.auto()
    SKIP_EFFECT = enum.auto()
    REMOVE_DISABLE = enum.auto()
    OWN_CODE = enum.auto()
    DECLARE_WRITES = enum.auto()
    MAKE_CONTIGUOUS = enum.auto()
    ADD_DEFAULTS = enum.auto()
    WRITE_FAKE = enum.auto()
    MAKE_SYMBOLIC = enum.auto()


@dataclass(frozen=True)
class Rule:
    """Declares a rule. Its texts are Markdown, and its examples are run as tests.

    The examples are modules with a target `fn` or, for a rule about the environment, excerpts of a log.
    """

    id: str
    family: Family
    summary: str
    why: str
    remedy: str
    bad: str
    good: str
    severity: Severity = Severity.ERROR
    strategies: tuple[Strategy, ...] = ()
    """`fix` tries these in order. A finding of a rule that has any is marked as fixable."""
    fallbacks: tuple[Strategy, ...] = ()
    """`fix` tries these for a rule whose findings it can seldom remove."""

    def __post_init__(self) -> None:
        for field in fields(self):
            if type(text := getattr(self, field.name)) is str:
                object.__setattr__(self, field.name, inspect.cleandoc(text))


@dataclass(frozen=True)
class Sign:
    cue: str
    """Only lines that hold this literal text, given in lower case, are searched."""
    pattern: str
    """This regex ignores letter case. An apostrophe in it stands for any quotation mark, escaped or not."""
    conclude: Callable[[re.Match[str], Spot, Environment], Finding | None]
    within: tuple[str, ...] = ()
    """If given, one of these has to be in the line or its traceback."""
    raised_in: tuple[str, ...] = ()
    """If given, the error has to come from one of these files of torch's or triton's."""

    def read(self, spot: Spot, environment: Environment) -> Finding | None:
        match = re.search(self.pattern.replace("'", r"""\\?['"`\u2018\u2019]"""), spot.line, re.IGNORECASE)
        if not match or spot.is_source_before(match.start()):
            return None
        if (self.within and not spot.follows(*self.within)) or (
            self.raised_in and not spot.was_raised_in(*self.raised_in)
        ):
            return None
        finding = self.conclude(match, spot, environment)
        return finding and dataclasses.replace(finding, evidence=(_quote(spot.line, match), *finding.evidence))


def _quote(line: str, match: re.Match[str]) -> str:
    start = 0 if match.start() < _LONGEST_QUOTE * 2 // 3 else match.start() - _LONGEST_QUOTE // 3
    end = start + _LONGEST_QUOTE
    return f"{'...' if start else ''}{line[start:end].strip()}{'...' if len(line) > end else ''}"
