"""Defines the `compilecheck trace` command."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..model.errors import UsageError
from ..model.request import Job, Limits
from . import options, reporting
from .reporting import Destination


def trace(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TARGET]...",
            help="path/file.py:fn, package.module:fn, module:Class.method or an nn.Module. "
            "Default: the targets in [tool.compilecheck].",
        ),
    ] = None,
    specs: options.Specs = None,
    inputs: options.Inputs = None,
    recorded: options.From = None,
    grad: options.Grad = True,
    autocast: options.Autocast = None,
    adapt: options.Adapt = None,
    backends: options.Backends = None,
    device: options.Device = None,
    dynamic: options.Dynamic = None,
    mode: options.Mode = None,
    quick: options.Quick = False,
    reference: Annotated[
        str | None,
        Option(metavar="MODULE:FN", help="Also compare the target and its gradients with this plain implementation."),
    ] = None,
    export: Annotated[
        bool, Option("--export", help="Also export it, load the saved program in a new process, and compare.")
    ] = False,
    repro: Annotated[
        Path | None, Option(metavar="DIR", help="Write a script there for each silently wrong result, to show it.")
    ] = None,
    python: options.Python = None,
    timeout: options.Timeout = None,
    max_memory: options.MaxMemory = None,
    fail_on: options.FailOn = None,
    select: options.Select = None,
    ignore: options.Ignore = None,
    baseline_file: options.Baseline = None,
    update_baseline: options.UpdateBaseline = False,
    statistics: options.Statistics = False,
    report_format: options.Format = "text",
    output: options.Output = None,
    verbose: options.Verbose = 0,
) -> None:
    """Compile each target with fullgraph=True and name every cause of failure.

    This imports and runs the target's code. The exit status is 0 for a pass, 1 for findings, and 2 if a target
    could not be checked.
    """
    # Imported here so that --help does not wait for them.
    from ..commands.results.repro import ScriptFolder
    from ..commands.trace import trace as check_targets
    from ..model.events import Entered
    from ..settings.baseline import Baseline
    from ..settings.config import Target
    from .jobs import compile_options, doing, job_for, with_inputs

    config = options.settings()
    start, chosen = (Path.cwd(), tuple(map(Target, targets))) if targets else (config.folder, config.targets)
    if not chosen:
        raise UsageError("give a TARGET, such as `kernels.py:fn`, or list `targets` in [tool.compilecheck].")
    if specs or inputs or recorded:
        chosen = tuple(Target(entry.target, tuple(specs or ()), inputs) for entry in chosen)
    destination = Destination(report_format, output, verbose > 0, baseline_file, start=start, statistics=statistics)
    limits, policy = Limits.validated(timeout, max_memory), config.policy(fail_on, ignore, select)
    baseline = Baseline.opened(baseline_file, start, updating=update_baseline)
    compiling = compile_options(config, backends, dynamic, mode, quick and not reference)
    compiling = dataclasses.replace(compiling, export=export)
    scripts = ScriptFolder(repro) if repro else None
    jobs = [job_for(target, start, compiling, device, grad, config.packages_to_adapt(adapt)) for target in chosen]
    jobs = with_inputs([dataclasses.replace(job, reference=reference) for job in jobs], recorded, autocast)

    with reporting.status_line() as show:

        def progress(job: Job, entered: Entered) -> None:
            position = f"[{jobs.index(job) + 1}/{len(jobs)}] " if len(jobs) > 1 else ""
            show(position + doing(job, entered))

        report = check_targets(jobs, python, limits, policy, progress, scripts)
    destination.finish(report, policy, baseline)
