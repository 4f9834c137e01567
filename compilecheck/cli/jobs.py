"""Makes the jobs for a worker from a command's options."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from ..model.errors import UsageError, choose
from ..model.events import Entered
from ..model.request import CompileOptions, Job
from ..model.specs import DTYPES, parse_device
from ..render.literal import one_line
from ..settings.config import Config, Target


def compile_options(
    config: Config, backends: Sequence[str] | None, dynamic: bool | None, mode: str | None = None, quick: bool = False
) -> CompileOptions:
    """Return the compile options. The settings' `mode` is for inductor, so it counts only with that backend."""
    mode = config.mode if mode is None and "inductor" in (backends or ()) else mode
    return CompileOptions.validated(backends or (), dynamic, mode, quick)


def named_target(
    config: Config, target: str, specs: Sequence[str] | None, inputs: str | None, recorded: Path | None
) -> Target:
    """Return the target with the given inputs or, if there are none, with those that the settings list for it."""
    given = Target(target, tuple(specs or ()), inputs)
    if specs or inputs or recorded or config.folder != Path.cwd():
        return given
    return next((listed for listed in config.targets if listed.target == target), given)


def job_for(
    target: Target, start: Path, options: CompileOptions, device: str | None, grad: bool, adapt: tuple[str, ...]
) -> Job:
    device = None if device is None else parse_device(device)
    return Job(target.target, str(start), options, target.input, target.inputs, device, not grad, adapt)


def with_inputs(jobs: Sequence[Job], recorded: Path | None, autocast: str | None) -> list[Job]:
    """Return the jobs as `--from` and `--autocast` change them."""
    if autocast is not None:
        names = [name for name, dtype in DTYPES.items() if dtype in ("bfloat16", "float16")]
        dtype = DTYPES[choose("autocast dtype", autocast.lower().removeprefix("torch."), names)]
        jobs = [dataclasses.replace(job, autocast=dtype) for job in jobs]
    if recorded is None:
        return list(jobs)
    if any(job.specs or job.inputs for job in jobs):
        raise UsageError("--from gives the inputs, so it does not go with -i or --inputs.")
    from ..commands.recorded_jobs import job_from
    from ..settings.calls_folder import CallsFolder

    recorded_calls = CallsFolder.existing(recorded).read()
    return [job_from(job, recorded_calls) for job in jobs]


def doing(job: Job, entered: Entered) -> str:
    return one_line(f"{job.target}: {entered.phase.value}{f' under {entered.backend}' if entered.backend else ''}")
