"""Running drafts in workers. The user's own files are only ever read."""

import dataclasses
import hashlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..engine.audit import patience, resumed, why_stopped
from ..engine.bench import bench_with
from ..engine.trace import Tracer
from ..model.audit import TrialBegun
from ..model.events import CheckerFailed, Died, Event, Failure, Refused, TargetRaised, Unchecked, each, last
from ..model.report import Result
from ..model.request import BenchPlan, CompileOptions, Job
from ..model.studies import Declared, Entangled, Sample, Study, Topic
from .declined import Declined
from .draft import Draft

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
class Experiments:
    samples: list[Sample]
    """The first is the example."""
    entangled: Entangled
    declared: Declared | None


class Lab:
    def __init__(self, tracer: Tracer, job: Job, folder: str, announce: Callable[[str], None]) -> None:
        self.tracer, self.job, self.folder, self.announce = tracer, job, folder, announce
        self._studied: dict[str, list[Event]] = {}
        self._traced: dict[str, Diagnosis] = {}
        self._slowest = 0.0

    def trace(self, draft: Draft, options: CompileOptions, study: Study | None = None) -> Diagnosis:
        job = dataclasses.replace(self._job_for(draft, study), options=options)
        if repr(job) not in self._traced:
            began = time.monotonic()
            self._traced[repr(job)] = Diagnosis(draft, *self.tracer.check(job))
            self._slowest = max(self._slowest, time.monotonic() - began)
        _require_no_internal_error(self._traced[repr(job)].events)
        return self._traced[repr(job)]

    def bench(self, draft: Draft) -> Result:
        self.announce("timing")
        options = dataclasses.replace(self.job.options, backends=self.job.options.backends[-1:])
        plan = BenchPlan(_BENCH_SECONDS, cuda_graphs=False)
        return bench_with(self.tracer, dataclasses.replace(self._job_for(draft, None), options=options, bench=plan))[0]

    def experiment(self, draft: Draft, name: str) -> Experiments:
        """On the op of that name or, for a plain name, on the function that the draft captures."""
        self.announce(f"learning the contract of `{name}`")
        events = self.study(draft, Study(Topic.CONTRACT, op=name if "::" in name else None))
        samples, entangled, gap = each(events, Sample), last(events, Entangled), last(events, Unchecked)
        if gap or not samples or not entangled:
            raise Declined(gap.reason if gap else "it could not be run on copies of its arguments")
        return Experiments(samples, entangled, last(events, Declared))

    def study(self, draft: Draft, study: Study) -> list[Event]:
        """A trial that crashes or hangs is passed over. Raises `Declined` if none could begin."""
        if (key := repr(self._job_for(draft, study))) not in self._studied:
            self._studied[key] = self._trials(draft, study)
        return self._studied[key]

    def _trials(self, draft: Draft, study: Study) -> list[Event]:
        def run_from(first: int) -> list[Event]:
            job = self._job_for(draft, dataclasses.replace(study, first=first))
            return self.tracer.supervisor.run(job, seconds=round(patience(self._slowest)))

        events: list[Event] = []
        for seen in resumed(run_from):
            events += seen
            _require_no_internal_error(seen)
            if raised := last(seen, TargetRaised):
                raise Declined(f"the changed code raises {raised.failure.kind}: {raised.failure.message}")
            if last(seen, Refused) or (last(seen, Died) and not last(seen, TrialBegun)):
                raise Declined(why_stopped(seen))
        return events

    def _job_for(self, draft: Draft, study: Study | None) -> Job:
        copies = {}
        for path, content in draft.edited.items():
            copies[path] = os.path.join(self.folder, f"{hashlib.sha256(content).hexdigest()[:24]}.py")
            if not os.path.exists(copies[path]):
                Path(copies[path]).write_bytes(content)
        return dataclasses.replace(self.job, study=study, copies=copies, for_fix=True)


def _require_no_internal_error(events: list[Event]) -> None:
    if failed := last(events, CheckerFailed):
        raise WorkerFailed(failed.failure)
