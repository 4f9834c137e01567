"""Runs an unmodified program, and watches its compiles."""

import dataclasses
import math
import os
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..model.errors import UsageError
from ..model.events import (
    Compiled,
    Died,
    Event,
    Exited,
    Interrupted,
    Started,
    Switch,
    SwitchedOff,
    adapted_kernels,
    adapted_packages,
    each,
    last,
)
from ..model.report import Finding, NotChecked, Outcome, Problem, Report, Result
from ..model.request import Limits, format_size
from ..model.targets import existing_file, no_such_package
from ..runner.cleaner import Cleaner
from ..runner.program import run_watched
from ..runner.ranks import Launch, Ran, RankFolder
from ..runner.signals import HeldSignals
from ..settings.ignores import without_ignored
from ..settings.policy import Policy
from .results.library_calls import with_library_calls_merged
from .results.problems import how_it_died
from .results.watched import COMPILED_NOTHING, findings_in, gaps_in, merged, own_failure

WHY_UNWATCHED = "It needs Python 3.10 or newer, and the PYTHONPATH and COMPILECHECK_WATCH that the program was given"
_GRACE_UNDER_TORCHRUN = 20
"""torchrun kills a rank 30 seconds after telling it to stop, and the report with it."""


@dataclass(frozen=True)
class Program:
    python: str
    name: str
    is_module: bool
    arguments: tuple[str, ...]
    adapt: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.is_module and not all(self.name.split(".")):
            raise UsageError(f"`{self.name}` is not the name of a module.")
        if not self.is_module and self.name != "-" and not os.path.exists(self.name):
            existing_file(self.name, os.getcwd(), suffix=".py")

    @property
    def command(self) -> list[str]:
        return [self.python, *(["-m"] if self.is_module else []), self.name, *self.arguments]

    def __str__(self) -> str:
        return f"-m {self.name}" if self.is_module else self.name


def run(program: Program, launch: Launch | None, limits: Limits, policy: Policy, signals: HeldSignals) -> Report | int:
    """Return the report or, if another rank will give it, this rank's exit status."""
    start, rank_folder = os.getcwd(), RankFolder(launch)
    grace = _GRACE_UNDER_TORCHRUN if launch else math.inf
    with Cleaner(rank_folder.own_folder) as cleaner:
        rank_folder.watch_folder.prepare(start, program.adapt)
        ending = run_watched(program.command, rank_folder.watch_folder, limits, signals, cleaner, grace)
        runs = rank_folder.leave(ending)
    if runs is None:  # a status of 1 for findings would have torchrun stop the others
        return 2 if failure_of("the program", ending) else 0
    events = [event for ran in runs for event in ran.events]
    findings = merged(finding for ran in runs for finding in _findings(ran))
    kept = policy.kept(findings)
    outcome, problem = _failure(runs) or _unknown_package(program, events) or (policy.outcome(kept), None)
    compiles = len(each(events, Compiled))
    gaps = tuple(_not_checked(runs, launch, compiled=bool(compiles or findings)))
    notes = (*_notes(runs, findings), *policy.notes(findings))
    facts = {"compiles": str(compiles)}
    if ranks := sorted({event.rank for event in each(events, Started) if event.rank is not None}):
        facts["ranks"] = ", ".join(map(str, ranks))
    result = Result(str(program), outcome, {}, kept, gaps, notes=notes, problem=problem, facts=facts)
    result = dataclasses.replace(without_ignored(result, policy, start), adapted=adapted_kernels(events))
    started = last(events, Started)
    return Report("run", started.environment if started else {}, (with_library_calls_merged(result),))


def _findings(ran: Ran) -> Iterator[Finding]:
    for events in ran.processes:
        started = last(events, Started)
        rank = started.rank if started and started.rank is not None else ran.rank
        for finding in findings_in(events):
            yield dataclasses.replace(finding, ranks=() if rank is None else (rank,))


def _failure(runs: Sequence[Ran]) -> tuple[Outcome, Problem] | None:
    # When one rank fails, torchrun interrupts the others.
    for ran in sorted(runs, key=lambda ran: last(ran.ending, Interrupted) is not None):
        if failure := failure_of("the program" if ran.rank is None else f"rank {ran.rank}", ran.ending):
            return failure
    for ran in runs:
        if not ran.processes:
            remedy = "It needs Python 3.10 or newer, started so that it reads PYTHONPATH."
            return Outcome.INTERNAL_ERROR, Problem("the program ran, but could not be watched", remedy)
        if problem := own_failure(ran.events):
            return Outcome.INTERNAL_ERROR, problem
        if ran.lost_events:
            remedy = "Set TMPDIR to a folder that has free space and that all its processes can write."
            return Outcome.INTERNAL_ERROR, Problem("the program ran, but not all it compiled could be recorded", remedy)
        if switch := _switch_that_fails(ran.events):
            message = f"the program uses torch.compile, but {switch.value} turns Dynamo off"
            return Outcome.TARGET_ERROR, Problem(message, f"Run without {switch.value}.")
    return None


def _unknown_package(program: Program, events: Sequence[Event]) -> tuple[Outcome, Problem] | None:
    """Only the program knows its path, so a name that it cannot import shows after it has run."""
    unknown = [name for name in program.adapt if name not in adapted_packages(events)]
    has_compiled = last(events, Compiled) is not None
    if unknown and has_compiled:
        return Outcome.TARGET_ERROR, Problem(no_such_package(unknown[0]))
    return None


def _switch_that_fails(events: Sequence[Event]) -> Switch | None:
    """Return a switch that turned Dynamo off. A stance such as `force_eager` may serve to compare compiled results."""
    switches = (event.switch for event in each(events, SwitchedOff))
    return next((switch for switch in switches if not switch.is_stance or not last(events, Compiled)), None)


def failure_of(who: str, ending: Sequence[Event]) -> tuple[Outcome, Problem] | None:
    died, interrupted = last(ending, Died), last(ending, Interrupted)
    if died and died.out_of_seconds:
        return Outcome.TIMEOUT, Problem(f"{who} was stopped after {died.out_of_seconds:g} s")
    if died and died.out_of_memory:
        return Outcome.MEMORY, Problem(f"{who} was stopped at the memory limit of {format_size(died.out_of_memory)}")
    if interrupted:
        return Outcome.TARGET_ERROR, Problem(f"{who} was interrupted by {signal.Signals(interrupted.signal).name}")
    if status := each(ending, Exited)[0].status:
        return Outcome.CRASH if status < 0 else Outcome.TARGET_ERROR, Problem(f"{who} {how_it_died(Died(status))}")
    return None


def _not_checked(runs: Sequence[Ran], launch: Launch | None, *, compiled: bool) -> Iterator[NotChecked]:
    gaps = gaps_in([event for ran in runs for event in (*ran.events, *ran.ending)], WHY_UNWATCHED)
    yield from gaps
    if not compiled and not gaps:
        yield COMPILED_NOTHING
    if launch and launch.machines > 1:
        yield NotChecked("ranks on other machines", "each machine gives a report of its own")
    if launch and len(runs) < launch.ranks_here:
        yield NotChecked("the other ranks on this machine", "they did not start under `compilecheck run` in time")


def _notes(runs: Sequence[Ran], findings: Sequence[Finding]) -> Iterator[str]:
    was_killed = any(exited.status < 0 for ran in runs for exited in each(ran.ending, Exited))
    if was_killed and any(finding.count > 1 for finding in findings):
        yield "The program was cut short, so a line may have run up to twice as often as is shown."
