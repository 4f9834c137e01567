"""Implements `survey`, which checks each kernel of a package on the calls that a command has made."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import as_completed

from ..environment.interpreter import find_interpreter
from ..model.events import Defined, Event, NotImported, each
from ..model.phrases import first_few, joined
from ..model.recorded import Kernel
from ..model.report import NotChecked, Outcome, Problem, Report, Result
from ..model.request import FromRecording, Job, Limits, ListKernelsTask
from ..runner.trials import run_trials
from ..settings.calls_folder import RecordedCall, Recording
from ..settings.policy import Policy
from .pool import Pool
from .recorded_jobs import best_call_for, jobs_for, without_spare_failures
from .results import kernel_rows
from .results.judge import stops_capture
from .results.kernel_rows import Checked, CheckedKind
from .results.never_called import never_called
from .results.problems import find_problem, why_stopped
from .survey_recording import CommandRun
from .trace import Tracer

_MOST_NAMED = 3

Progress = Callable[[int, int, str], None]
"""Gets how many functions have been checked, how many there are, and the name of the last."""


def survey(
    recording: Recording,
    run: CommandRun,
    template: Job,
    python: str | None,
    limits: Limits,
    policy: Policy,
    workers: int,
    progress: Progress,
) -> Report:
    """Check each kernel. `template` has the options for every job."""
    if run.is_interrupted:
        return Report("survey", run.environment, (), survey=run.survey)
    template = dataclasses.replace(template, recording=FromRecording(recording.package, search_path=run.search_path))
    kernels = sorted({kernel for call in recording.calls for kernel in call.header.kernels}, key=lambda it: it.target)
    chosen = {kernel: best_call_for(kernel, recording.calls) for kernel in kernels}
    calls = list({_unit(call): call for call in chosen.values()}.values())
    checked: dict[str, Checked] = {}
    python, workers = find_interpreter(python or run.python), min(workers, len(calls) + 1)
    with Pool(python, template.options.backends, limits, policy, workers) as pool:
        listing = pool.submit(functools.partial(_list_kernels, template, limits))
        pending = {pool.submit(functools.partial(_check, call, recording, run, template)): call for call in calls}
        for done in as_completed(pending):
            checked[_unit(pending[done])] = done.result()
            progress(len(checked), len(calls), pending[done].header.function)
        defined, gaps = listing.result()
    rows = [kernel_rows.row(kernel, checked[_unit(chosen[kernel])], checked.values(), policy) for kernel in kernels]
    rows += map(_never_saved, {seen.kernel for seen in recording.reached if seen.kernel} - set(kernels))
    whole = dataclasses.replace(run.survey, not_checked=(*run.survey.not_checked, *gaps, *_not_kept(recording)))
    if not rows and not whole.problem:
        remedy = "A kernel is a custom op, an `autograd.Function`, or a function that launches Triton or native code."
        whole = dataclasses.replace(whole, problem=Problem(f"no kernel of `{recording.package}` was called", remedy))
    not_called = never_called(defined, {seen.target for seen in recording.reached}, {row.target for row in rows})
    rows.sort(key=lambda row: row.target)
    return Report("survey", pool.environment or run.environment, tuple(rows), survey=whole, not_called=not_called)


def _unit(call: RecordedCall) -> str:
    """Return a key for what is checked together: all the saved calls of one function, or one live call."""
    return call.path if call.header.not_saved else call.header.function


def _not_kept(recording: Recording) -> Iterator[NotChecked]:
    if names := sorted(f"`{seen.target.partition(':')[2]}`" for seen in recording.reached if seen.has_more_calls):
        reason = "they have other dtypes, flags or numbers than those that are kept. Survey fewer tests at a time"
        yield NotChecked(f"further calls of {joined(names)}", reason)


def _never_saved(kernel: Kernel) -> Result:
    problem = Problem(
        "it was called, but no call could be recorded",
        "A call is not recorded if it raises or crashes, or runs under a transform, a tracer or a CUDA graph.",
    )
    return kernel_rows.unchecked_row(kernel, problem)


def _check(
    call: RecordedCall, recording: Recording, run: CommandRun, template: Job, tracer: Tracer, worker: int
) -> Checked:
    function = call.header.function
    template = dataclasses.replace(template, target=function, worker=worker)
    if call.header.not_saved:
        return _checked_live(call, run, template, tracer)
    kinds = []
    jobs = [(header, tracer.with_calls_that_replay(job)) for header, job in jobs_for(function, recording, template)]
    for header, job in without_spare_failures(jobs):
        result, _ = tracer.check(job)
        tries_adapt = any(map(stops_capture, result.findings)) and recording.package not in template.adapt
        kinds.append(CheckedKind(header, result, tracer.check(_adapted(job))[0] if tries_adapt else None))
    return Checked(function, tuple(kinds))


def _adapted(job: Job) -> Job:
    assert job.recording
    options = dataclasses.replace(job.options, quick=True)
    return dataclasses.replace(job, adapt=(*job.adapt, job.recording.package), options=options)


def _checked_live(call: RecordedCall, run: CommandRun, job: Job, tracer: Tracer) -> Checked:
    header, name = call.header, os.path.basename(call.path)
    plain, adapted = (run.folder.live_mailbox(name, it).events() if run.folder else [] for it in (False, True))
    if not plain:
        problem = Problem(f"its call could not be saved: {header.not_saved}")
        return Checked(
            header.function, (CheckedKind(header, Result(job.target, Outcome.TARGET_ERROR, problem=problem)),)
        )
    assert job.recording
    job = dataclasses.replace(job, recording=dataclasses.replace(job.recording, is_entry=header.is_entry))
    result = tracer.judged(job, plain)
    note = f"Its call could not be saved, since {header.not_saved}. It was checked in the command's own process."
    result = dataclasses.replace(result, notes=(*result.notes, note))
    with_adapt = tracer.judged(_adapted(job), adapted) if adapted else None
    return Checked(header.function, (CheckedKind(header, result, with_adapt),))


def _list_kernels(template: Job, limits: Limits, tracer: Tracer, worker: int) -> tuple[list[Defined], list[NotChecked]]:
    def start(first: int, seconds: float) -> list[Event]:
        job = dataclasses.replace(template, task=ListKernelsTask(), first_trial=first)
        return tracer.supervisor.run(job, seconds=seconds)

    trials = run_trials(start, limits.seconds)
    failures: dict[str, list[str]] = {}
    for failure in each(trials.events, NotImported):
        failures.setdefault(failure.error, []).append(f"`{failure.module}`")
    gaps = [
        NotChecked(f"which kernels are in {first_few(names, _MOST_NAMED)}", f"importing raises {error}")
        for error, names in failures.items()
    ]
    gaps += (
        NotChecked(f"which kernels `{trial.what}` has", why_stopped(events))
        for trial, events in trials.stopped
        if trial
    )
    stopped = None if any(trial for trial, _ in trials.stopped) else find_problem(trials.events)
    if stopped or trials.is_cut_short:
        reason = stopped[1].message if stopped else "importing its modules took too long, or crashed too often"
        gaps.append(NotChecked("which kernels were never called", reason))
    return each(trials.events, Defined), gaps
