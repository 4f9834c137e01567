"""Runs the command of a survey, with the recorder in each of its Python processes."""

import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..model.errors import UsageError
from ..model.events import (
    CheckerFailed,
    Event,
    Exited,
    Interrupted,
    PackageImported,
    Started,
    Unchecked,
    each,
    from_lines,
    last,
)
from ..model.recorded import RecordingPlan
from ..model.report import NotChecked, Problem, Survey
from ..model.request import Limits
from ..model.watch_folder import WatchFolder
from ..runner.cleaner import Cleaner
from ..runner.program import run_watched
from ..runner.signals import HeldSignals
from .results.problems import internal_error
from .results.watched import gaps_in
from .run import WHY_UNWATCHED, failure_of


@dataclass(frozen=True)
class CommandRun:
    """Holds what a survey knows beyond the recorded calls. A survey of a folder has only the first field."""

    survey: Survey
    python: str | None = None
    search_path: tuple[str, ...] = ()
    folder: WatchFolder | None = None
    is_interrupted: bool = False
    environment: dict[str, str] = field(default_factory=dict)


def record(command: Sequence[str], plan: RecordingPlan, scratch: Path, limits: Limits) -> CommandRun:
    if shutil.which(command[0]) is None:
        advice = f" To run a script, write `-- python {command[0]}`." if command[0].endswith(".py") else ""
        raise UsageError(f"there is no program `{command[0]}`.{advice}")
    (path := scratch / "events").mkdir()
    folder = WatchFolder(str(path))
    folder.prepare(os.getcwd())
    folder.put_recording_plan(plan)
    with HeldSignals() as signals, Cleaner(scratch) as cleaner:
        ending = run_watched(command, folder, limits, signals, cleaner, math.inf, plan.package)
    events = [event for file in sorted(path.glob("*.jsonl")) for event in from_lines(file.read_bytes().splitlines())]
    gaps = [*gaps_in(ending, WHY_UNWATCHED), *(NotChecked(gap.what, gap.reason) for gap in each(events, Unchecked))]
    problem = _problem(plan.package, events, ending, lost_events=not folder.start())
    survey = Survey(plan.package, each(ending, Exited)[0].status, problem, tuple(dict.fromkeys(gaps)))
    started, imported = last(events, Started), last(events, PackageImported)
    environment, search_path = started.environment if started else {}, imported.search_path if imported else ()
    is_interrupted = last(ending, Interrupted) is not None
    return CommandRun(survey, environment.get("executable"), search_path, folder, is_interrupted, environment)


def _problem(package: str, events: Sequence[Event], ending: Sequence[Event], *, lost_events: bool) -> Problem | None:
    if failure := failure_of("the command", ending):
        return failure[1]
    if failed := last(events, CheckerFailed):
        return internal_error("recording calls", failed.failure)
    if lost_events:
        return Problem("not all that the command did could be recorded", "Set TMPDIR to a folder with free space.")
    if not last(events, PackageImported):
        return Problem(f"the command never imported `{package}`", "Give the name that the package is imported by.")
    return None
