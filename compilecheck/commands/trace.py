"""Checks targets, each in a process of its own."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence

from ..environment.interpreter import find_interpreter
from ..model.env_checks import EnvCheck, Step
from ..model.errors import UsageError
from ..model.events import Died, Entered, Event, Phase, Refused, Started, last
from ..model.report import Report, Result
from ..model.request import AuditTask, CompileOptions, Job, Limits, TraceTask
from ..model.specs import parse_specs
from ..model.targets import existing_file, names_saved_inputs, parse_reference
from ..runner.supervisor import Supervisor
from ..runner.trials import trial_timeout
from ..settings.ignores import without_ignored
from ..settings.policy import Policy
from . import recorded_jobs
from .audit import split_at_audit, with_audit
from .env_probes import run_env_check
from .export import export_events
from .results.blame import faults_of_environment
from .results.fixable import with_fixable_marked
from .results.judge import judge
from .results.library_calls import with_library_calls_merged
from .results.problems import crashed_before_reference, find_problem
from .results.repro import ScriptFolder

Progress = Callable[[Job, Entered], None]


def trace(
    jobs: Sequence[Job],
    python: str | None,
    limits: Limits,
    policy: Policy,
    progress: Progress,
    scripts: ScriptFolder | None = None,
) -> Report:
    """Check each job, and return the report. The jobs differ only in their targets and inputs."""
    results: list[Result] = []
    with tracer_for(jobs, python, limits, policy, progress) as tracer:
        for job in map(tracer.with_calls_that_replay, jobs):
            result, events = tracer.check(job)
            results.append(scripts.add(result, events, job) if scripts else result)
    return Report("trace", tracer.environment, tuple(results))


@contextlib.contextmanager
def tracer_for(
    jobs: Sequence[Job],
    python: str | None,
    limits: Limits,
    policy: Policy,
    progress: Progress,
    *,
    is_timed: bool = False,
) -> Iterator["Tracer"]:
    for job in jobs:
        _validate_inputs(job)
    python = find_interpreter(python)
    with Supervisor(python, jobs[0].options.backends, limits, is_timed=is_timed) as supervisor:
        yield Tracer(supervisor, python, limits, policy, progress)


class Tracer:
    def __init__(self, supervisor: Supervisor, python: str, limits: Limits, policy: Policy, progress: Progress) -> None:
        self.supervisor, self._policy = supervisor, policy
        self._python, self._limits, self._progress = python, limits, progress
        self.environment: dict[str, str] = {}
        self._audits: dict[str, dict[tuple[AuditTask, int], list[Event]]] = {}
        self._control = functools.cache(lambda device: self.run_apart(EnvCheck(Step.COMPILE, device)))

    def check(self, job: Job) -> tuple[Result, list[Event]]:
        bare = dataclasses.replace(job, options=CompileOptions(dynamic=job.options.dynamic))
        # An edited copy never changes, so its audit is cached, and holds for any backends.
        audits = self._audits.setdefault(repr(bare), {}) if job.copies else {}
        began = time.monotonic()
        events, audited = split_at_audit(self.observe(job, audits=not audits))

        def audit(task: AuditTask, first: int, seconds: float) -> list[Event]:
            if (task, first) not in audits:
                rest = dataclasses.replace(bare, task=task, first_trial=first)
                audits[task, first] = audited if audited and not first else self.supervisor.run(rest, seconds=seconds)
            return audits[task, first]

        spent = time.monotonic() - began
        seconds = min(trial_timeout(spent), max(self._limits.seconds - spent, 1))
        events = with_audit(events, job.options, audit, seconds)
        if job.options.export and not find_problem(events):
            events += export_events(job, self.supervisor)
        return self.judged(job, events), events

    def with_calls_that_replay(self, job: Job) -> Job:
        """Return the job with those of its recorded calls, if it has any, that give their recorded results."""
        return recorded_jobs.with_calls_that_replay(job, self.supervisor, self._limits.seconds)

    def observe(self, job: Job, *, audits: bool = False) -> list[Event]:
        try:
            parse_reference(job.target, job.start)
        except UsageError as error:
            return [Refused(str(error))]

        if job.recording and not job.recording.files:
            reason = job.recording.left_out[0]
            return [Refused(f"no recorded call can be made again: {reason}. If the code has changed, record again.")]

        def on_event(event: Event) -> None:
            if isinstance(event, Entered):
                self._progress(job, event)

        on_event(Entered(Phase.START))
        if job.task != TraceTask():
            return self.supervisor.run(job, on_event)
        events = self.supervisor.run(dataclasses.replace(job, task=TraceTask(audits=audits)), on_event)
        if not crashed_before_reference(events):
            return events
        # Whose fault the crash is shows only if the uncompiled run goes first.
        retried = self.supervisor.run(dataclasses.replace(job, task=TraceTask(cold=False, audits=audits)), on_event)
        compiling = Entered(Phase.COMPILED, job.options.backends[0])
        if compiling in retried and not last(retried, Died):
            return [*events, compiling]  # only tracing before the first call crashes it
        return retried

    def judged(self, job: Job, events: Sequence[Event]) -> Result:
        if started := last(events, Started):
            self.environment = started.environment
        faults = faults_of_environment(events, self._python, self._control)
        if job.recording and not job.recording.is_entry:
            events = recorded_jobs.as_inner_calls(events)
        result = judge(job.target, events, job.options, self._policy, faults)
        result = without_ignored(result, self._policy, job.start, job.copies)
        return with_fixable_marked(with_library_calls_merged(result), events)

    def run_apart(self, env_check: EnvCheck) -> str | None:
        """Run the check in a new interpreter, and return its error."""
        with Supervisor(self._python, (), self._limits) as apart:
            return run_env_check(apart, env_check).error


def _validate_inputs(job: Job) -> None:
    """Validate the job's inputs before torch is loaded, so that a mistake fails at once."""
    parse_specs(job.specs)
    if job.reference:
        parse_reference(job.reference, job.start)
    if job.inputs and names_saved_inputs(job.inputs):
        existing_file(job.inputs, job.start, suffix=".pt")
    elif job.inputs:
        parse_reference(job.inputs, job.start)
