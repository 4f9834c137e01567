"""Runs drafts in workers. The user's own files are only ever read."""

import dataclasses
import hashlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..commands.bench import bench_with
from ..commands.results.problems import why_stopped
from ..commands.trace import Tracer
from ..model.env_checks import EnvCheck, Step
from ..model.events import CheckerFailed, Died, Event, Failure, Refused, TargetRaised, Unchecked, each, last
from ..model.fixing import Declared, HiddenState, Sample
from ..model.report import Result
from ..model.request import BenchTask, CompileOptions, Job, SampleTask, Task, TraceTask
from ..runner.trials import Trials, run_trials, trial_timeout
from .draft import Draft
from .reasons import Declined, Reason

_BENCH_SECONDS = 1.0


class WorkerFailed(Exception):
    """compilecheck's own code raised in a worker."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass(frozen=True)
class Diagnosis:
    draft: Draft
    result: Result
    events: list[Event]


@dataclass(frozen=True)
class KernelSamples:
    samples: list[Sample]
    """The first sample is the example."""
    hidden_state: HiddenState
    declared: Declared | None


class DraftRunner:
    def __init__(self, tracer: Tracer, job: Job, folder: str, announce: Callable[[str], None]) -> None:
        self.tracer, self.job, self.folder, self.announce = tracer, job, folder, announce
        self._trials: dict[str, Trials] = {}
        self._traced: dict[str, Diagnosis] = {}
        self._slowest = 0.0
        self._warming: threading.Thread | None = None

    def trace(self, draft: Draft, options: CompileOptions, task: Task | None = None) -> Diagnosis:
        job = dataclasses.replace(self._job_for(draft, task or TraceTask()), options=options)
        if repr(job) not in self._traced:
            began = time.monotonic()
            self._traced[repr(job)] = Diagnosis(draft, *self.tracer.check(job))
            self._slowest = max(self._slowest, time.monotonic() - began)
        _require_no_internal_error(self._traced[repr(job)].events)
        return self._traced[repr(job)]

    def warm_up_inductor(self) -> None:
        """Fill inductor's cache on another core, while a long search uses only the first backends."""
        if self.job.is_large and "inductor" in self.job.options.backends and not self._warming:
            self._warming = threading.Thread(target=self.tracer.run_apart, args=(EnvCheck(Step.WARM_UP),))
            self._warming.start()

    def bench(self, draft: Draft) -> Result:
        self.announce("timing")
        options = dataclasses.replace(self.job.options, backends=self.job.options.backends[-1:])
        job = self._job_for(draft, BenchTask(_BENCH_SECONDS, cuda_graphs=False))
        return bench_with(self.tracer, dataclasses.replace(job, options=options))[0]

    def sample(self, draft: Draft, name: str, *, is_op: bool = True) -> KernelSamples:
        """Sample calls of the op of that name, or else of the function that the draft captures."""
        self.announce(f"learning the contract of `{name}`")
        events = self.run_task(draft, SampleTask(name if is_op else None))
        samples, hidden_state, gap = each(events, Sample), last(events, HiddenState), last(events, Unchecked)
        if gap or not samples or not hidden_state:
            raise Declined(Reason.NOT_SAMPLED, cause=gap.reason if gap else "no call of it returned")
        return KernelSamples(samples, hidden_state, last(events, Declared))

    def run_task(self, draft: Draft, task: Task) -> list[Event]:
        """Return the events of a task. A trial that crashes or hangs is passed over."""
        job = self._job_for(draft, task)

        def start(first: int, seconds: float) -> list[Event]:
            return self.tracer.supervisor.run(dataclasses.replace(job, first_trial=first), seconds=seconds)

        if repr(job) not in self._trials:
            self._trials[repr(job)] = run_trials(start, trial_timeout(self._slowest))
        trials = self._trials[repr(job)]
        _require_no_internal_error(trials.events)
        if raised := last(trials.events, TargetRaised):
            raise Declined(Reason.DOES_NOT_RUN, problem=f"it raises {raised.failure.kind}: {raised.failure.message}")
        for trial, events in trials.stopped:
            if not trial and any(isinstance(event, Refused | Died) for event in events):
                raise Declined(Reason.DOES_NOT_RUN, problem=why_stopped(events))
        return trials.events

    def _job_for(self, draft: Draft, task: Task) -> Job:
        copies = {}
        for path, content in draft.edited.items():
            copies[path] = os.path.join(self.folder, f"{hashlib.sha256(content).hexdigest()[:24]}.py")
            if not os.path.exists(copies[path]):
                Path(copies[path]).write_bytes(content)
        return dataclasses.replace(self.job, task=task, copies=copies)


def _require_no_internal_error(events: list[Event]) -> None:
    if failed := last(events, CheckerFailed):
        raise WorkerFailed(failed.failure)
