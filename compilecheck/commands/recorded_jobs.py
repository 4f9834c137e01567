"""Makes jobs from the calls that `survey` has recorded."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..model.audit import OpCall
from ..model.errors import UsageError, advice
from ..model.events import CheckerFailed, Event, Replayable, each, last
from ..model.kernels import Varied
from ..model.recorded import Header, Kernel
from ..model.request import FromRecording, Job, ReproduceTask
from ..model.targets import parse_reference
from ..runner.supervisor import Supervisor
from ..runner.trials import run_trials
from .results.problems import find_problem, why_stopped

if TYPE_CHECKING:
    from ..settings.calls_folder import RecordedCall, Recording

_CALLED_AS = (".apply", ".forward", ".__call__")
_ENOUGH_ELEMENTS = 16


def best_call_for(kernel: Kernel, calls: Iterable["RecordedCall"]) -> "RecordedCall":
    """Return a call of the function through which the kernel is best checked."""

    def merit(call: "RecordedCall") -> tuple[object, ...]:
        header = call.header
        return not header.not_saved, header.needs_gradients, header.is_entry, -len(header.kernels)

    return max((call for call in calls if kernel in call.header.kernels), key=merit)


def jobs_for(function: str, recording: "Recording", template: Job) -> list[tuple[Header, Job]]:
    """Return a job for each kind of call, those with gradients first. The audit varies only a job's first call."""
    calls = [call for call in recording.calls if call.header.function == function and not call.header.not_saved]
    groups: dict[object, list[RecordedCall]] = {}
    for call in sorted(calls, key=lambda call: _as_an_example(call.header)):
        groups.setdefault((call.header.kind, call.header.autocast, frozenset(call.header.kernels)), []).append(call)
    jobs = []
    for group in groups.values():
        header = group[0].header
        source = dataclasses.replace(
            template.recording or FromRecording(recording.package),
            function=function,
            modules=header.modules,
            files=tuple(call.path for call in group),
            is_entry=any(call.header.is_entry for call in calls),
        )
        no_grad, autocast = template.no_grad or header.no_grad, template.autocast or header.autocast
        jobs.append((header, dataclasses.replace(template, recording=source, no_grad=no_grad, autocast=autocast)))
    return jobs


def _as_an_example(header: Header) -> tuple[bool, int, int]:
    """Return a key that puts the best example first. That is the smallest call whose tensors can show a fault."""
    return not header.needs_gradients, max(_ENOUGH_ELEMENTS - header.elements, 0), header.elements


def without_spare_failures(jobs: Sequence[tuple[Header, Job]]) -> Iterator[tuple[Header, Job]]:
    """Leave out each job whose calls cannot be made again, if others check its kernels. They then give the reason."""
    sources = [(header, job, job.recording) for header, job in jobs if job.recording]
    checked = {kernel for header, _, source in sources if source.files for kernel in header.kernels}
    spare = [source for header, _, source in sources if not source.files and checked.issuperset(header.kernels)]
    reasons = [reason for source in spare for reason in source.left_out]
    for header, job, source in sources:
        if source not in spare:
            source = dataclasses.replace(source, left_out=(*source.left_out, *reasons))
            yield header, dataclasses.replace(job, recording=source)


def job_from(job: Job, recording: "Recording") -> Job:
    """Return the job on the recorded calls of its target, which is a recorded function or a kernel that one reaches."""
    reference = parse_reference(job.target, job.start)
    module, folders = (
        _module_of(reference.container, recording.package) if reference.is_file else (reference.container, ())
    )
    if module.partition(".")[0] != recording.package.partition(".")[0] and module != "torch":
        raise UsageError(
            f"--from: the folder holds calls of `{recording.package}`, and `{job.target}` is not part of it."
        )
    choices = {
        kernel.target: best_call_for(kernel, recording.calls)
        for call in recording.calls
        for kernel in call.header.kernels
    }
    choices |= {
        call.header.function: call for call in sorted(recording.calls, key=lambda call: not call.header.not_saved)
    }
    matches = [name for name in choices if _is_named(name, module, reference.attribute)]
    matches = [name for name in matches if name.partition(":")[0] == module] or matches
    if not matches or (module == "torch" and not any(name.startswith("torch:") for name in matches)):
        raise UsageError(
            f"--from: no call of `{job.target}` was recorded. {advice(job.target, sorted(choices))}".strip()
        )
    if len({choices[name].header.function for name in matches}) > 1:
        raise UsageError(f"--from: `{job.target}` could mean {' or '.join(f'`{name}`' for name in sorted(matches))}.")
    header = choices[matches[0]].header
    if header.not_saved:
        raise UsageError(f"--from: the call of `{header.function}` could not be saved: {header.not_saved}.")
    template = dataclasses.replace(job, recording=FromRecording(recording.package, search_path=folders))
    jobs = jobs_for(header.function, recording, template)
    reaching = [job for kind, job in jobs if matches[0] in (kind.function, *(kernel.target for kernel in kind.kernels))]
    first, *others = reaching
    assert first.recording
    left_out = ("it has other dtypes, flags or modes than the example. `survey --from` checks it",) * bool(others)
    return dataclasses.replace(first, recording=dataclasses.replace(first.recording, left_out=left_out))


def _module_of(file: str, package: str) -> tuple[str, tuple[str, ...]]:
    """Return the name of the package's module in this file, and the folder that the package is imported from."""
    parts, top = Path(file).with_suffix("").parts, package.partition(".")[0]
    at = max((at for at, part in enumerate(parts) if part == top), default=len(parts) - 1)
    return ".".join(parts[at:]).removesuffix(".__init__"), (str(Path(*parts[:at])),)


def _is_named(recorded: str, module: str, attribute: str) -> bool:
    """Return whether the user may mean it. A package usually exports what its modules define."""
    home, _, name = recorded.partition(":")
    stems = ({text, *(text.removesuffix(ending) for ending in _CALLED_AS)} for text in (name, attribute))
    return f"{home}.".startswith(f"{module}.") and bool(set.intersection(*stems))


def with_calls_that_replay(job: Job, supervisor: Supervisor, seconds: float) -> Job:
    if not (source := job.recording):
        return job

    def start(first: int, seconds: float) -> list[Event]:
        return supervisor.run(dataclasses.replace(job, task=ReproduceTask(), first_trial=first), seconds=seconds)

    trials = run_trials(start, seconds)
    if last(trials.events, CheckerFailed) or any(trial is None for trial, _ in trials.stopped):
        stopped = find_problem(trials.events)
        reasons = dict.fromkeys(
            source.files, stopped[1].message.removesuffix(".") if stopped else why_stopped(trials.events)
        )
    else:
        reasons = dict.fromkeys(source.files, "the time ran out before it")
        reasons |= {
            trial.what: f"{why_stopped(events)} when it was made again" for trial, events in trials.stopped if trial
        }
    outcomes = reasons | {replay.path: replay.difference or "" for replay in each(trials.events, Replayable)}
    files = tuple(file for file in source.files if not outcomes[file])
    left_out = (*dict.fromkeys(filter(None, outcomes.values())), *source.left_out)
    return dataclasses.replace(job, recording=dataclasses.replace(source, files=files, left_out=left_out))


def as_inner_calls(events: Sequence[Event]) -> list[Event]:
    """Return the events for a function that only the package has called, whose variations no caller may ever make."""

    def changed(event: Any) -> Any:
        call = getattr(event, "call", None)
        if not isinstance(call, OpCall) or call.variation.kind is Varied.NOTHING:
            return event
        inner = dataclasses.replace(call, variation=dataclasses.replace(call.variation, from_caller=False))
        return dataclasses.replace(event, call=inner)

    return list(map(changed, events))
