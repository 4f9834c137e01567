"""Reads what the command line, the project and a test's markers ask for."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from ..model.errors import UsageError, choose
from ..model.files import require_output
from ..model.request import FORMATS
from ..render.literal import literal
from ..settings.baseline import Baseline
from ..settings.config import load_config
from ..settings.policy import Policy, known_rule

_PREFIX = "--compilecheck-"


@dataclass(frozen=True)
class Settings:
    start: Path
    checks_all: bool
    policy: Policy
    baseline: Baseline | None
    output: Path | None
    format: str
    adapt: tuple[str, ...]

    @classmethod
    def of(cls, config: pytest.Config) -> "Settings":
        given, start = config.option, config.invocation_params.dir

        def path(name: str | None) -> Path | None:
            return start / os.path.expanduser(name) if name else None

        try:
            project, output = load_config(config.rootpath), path(given.compilecheck_output)
            baseline_file = path(given.compilecheck_baseline) or project.baseline
            require_output(output, baseline_file, f"{_PREFIX}output")
            updating = given.compilecheck_update_baseline
            baseline = Baseline.opened(baseline_file, start, updating=updating, prefix=_PREFIX)
            report_format = choose("format", given.compilecheck_format, FORMATS)
        except UsageError as error:
            raise pytest.UsageError(f"compilecheck: {literal(str(error))}") from None
        checks_all = given.compilecheck or config.getini("compilecheck")
        return cls(start, checks_all, project.policy(), baseline, output, report_format, project.adapt)


@dataclass(frozen=True)
class ItemSettings:
    """Holds the settings of one test."""

    is_watched: bool
    is_marked: bool
    policy: Policy
    max_recompiles: int | None

    @classmethod
    def of(cls, item: pytest.Item, settings: Settings) -> "ItemSettings":
        """Read the test's markers. Allowed rules add up, and otherwise the closest marker decides."""
        markers = list(item.iter_markers("compilecheck"))
        allowed, most, is_watched = set(settings.policy.ignored), None, settings.checks_all
        for marker in reversed(markers):
            if marker.args:
                raise UsageError(f"it takes only keywords, such as allow=[{marker.args[0]!r}].")
            for name in marker.kwargs:
                choose("argument", name, ("allow", "max_recompiles", "enabled"))
            allowed.update(_rules(marker.kwargs.get("allow", ())))
            most, is_watched = marker.kwargs.get("max_recompiles", most), marker.kwargs.get("enabled", True)
            if most is not None and (type(most) is not int or most < 0):
                raise UsageError(f"max_recompiles must be a whole number from 0 up, not {most!r}.")
            if not isinstance(is_watched, bool):
                raise UsageError(f"enabled must be True or False, not {is_watched!r}.")
        return cls(is_watched, bool(markers), dataclasses.replace(settings.policy, ignored=frozenset(allowed)), most)


def _rules(allow: object) -> list[str]:
    names = [allow] if isinstance(allow, str) else allow
    if not isinstance(names, list | tuple | set | frozenset):
        raise UsageError(f"allow must be a list of rule ids, not {allow!r}.")
    return [known_rule(name) for name in names]
