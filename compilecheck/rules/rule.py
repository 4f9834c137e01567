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

    def __post_init__(self) -> None:
        for field in fields(self):
            if type(text := getattr(self, field.name)) is str:
                object.__setattr__(self, field.name, inspect.cleandoc(text))
