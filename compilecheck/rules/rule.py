"""How a rule is declared."""

import enum
import inspect
from dataclasses import dataclass, fields

from ..model.report import Severity


class Family(enum.Enum):
    BREAKS = "Breaks"
    COMPILING = "Compiling"
    CORRECTNESS = "Correctness"
    COST = "Cost"
    ENVIRONMENT = "Environment"


class Strategy(enum.Enum):
    """A kind of edit that `fix` can make. It takes findings in the order of their first strategies."""

    HOIST = enum.auto()
    ALWAYS_COPY = enum.auto()
    DEFER_LOCK = enum.auto()
    WRAP = enum.auto()
    SKIP_EFFECT = enum.auto()
    REMOVE_DISABLE = enum.auto()
    OWN_CODE = enum.auto()
    DECLARE_WRITES = enum.auto()
    MAKE_CONTIGUOUS = enum.auto()
    WRITE_FAKE = enum.auto()


@dataclass(frozen=True)
class Rule:
    """The texts are Markdown. The examples are run as tests.

    They are modules with a target `fn` or, for a rule about the environment, excerpts of a log.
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
    """What `fix` tries, in this order. A finding of a rule that has any is marked as fixable."""
    fallbacks: tuple[Strategy, ...] = ()
    """What `fix` tries for a rule whose findings it can seldom remove."""

    def __post_init__(self) -> None:
        for field in fields(self):
            if type(text := getattr(self, field.name)) is str:
                object.__setattr__(self, field.name, inspect.cleandoc(text))
