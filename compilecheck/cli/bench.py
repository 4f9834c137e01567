"""Defines the `compilecheck bench` command."""

import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Option

from ..model.request import BACKENDS, DEFAULT_BENCH_SECONDS, BenchTask, Limits
from . import options, reporting
from .reporting import Destination


def bench(
    target: options.Target,
    specs: options.Specs = None,
    inputs: options.Inputs = None,
    recorded: options.From = None,
    grad: options.Grad = True,
    autocast: options.Autocast = None,
    adapt: options.Adapt = None,
    seconds: Annotated[
        float,
        Option(
            "--seconds",
            metavar="SECONDS",
            show_default=False,
            help=f"How long to time for. Default: {DEFAULT_BENCH_SECONDS:g}.",
        ),
    ] = DEFAULT_BENCH_SECONDS,
    backends: Annotated[
        list[str] | None,
        Option("--backend", metavar="NAME", help=f"One of {', '.join(BACKENDS)}. Repeats. Default: inductor."),
    ] = None,
    cuda_graphs: Annotated[
        bool,
        Option(
            "--cuda-graphs/--no-cuda-graphs",
            show_default=False,
            help="On a GPU, time CUDA graphs too. Default: --cuda-graphs.",
        ),
    ] = True,
    device: options.Device = None,
    dynamic: options.Dynamic = None,
    mode: options.Mode = None,
    python: options.Python = None,
    timeout: options.Timeout = None,
    max_memory: options.MaxMemory = None,
    fail_on: options.FailOn = None,
    select: options.Select = None,
    ignore: options.Ignore = None,
    report_format: options.Format = "text",
    output: options.Output = None,
    verbose: options.Verbose = 0,
) -> None:
    """Time the target uncompiled and compiled, and say where the time goes.

    This imports and runs the target's code many times. Costs are warnings. The exit status is 0 if it was timed, 1 if
    compiling it fails or changes its result, and 2 if it could not be run.
    """
    # Imported here so that --help does not wait for them.
    from ..commands.bench import bench as time_target
    from . import jobs

    config = options.settings()
    destination = Destination(report_format, output, verbose > 0)
    limits, policy = Limits.validated(timeout, max_memory), config.policy(fail_on, ignore, select)
    compiling = jobs.compile_options(
        config, backends or [max(config.backends, key=BACKENDS.index, default="inductor")], dynamic, mode
    )
    named = jobs.named_target(config, target, specs, inputs, recorded)
    job = jobs.job_for(named, Path.cwd(), compiling, device, grad, config.packages_to_adapt(adapt))
    job = dataclasses.replace(job, task=BenchTask.validated(seconds, cuda_graphs, limits))

    (job,) = jobs.with_inputs([job], recorded, autocast)
    with reporting.status_line() as show:
        report = time_target(job, python, limits, policy, lambda job, entered: show(jobs.doing(job, entered)))
    destination.finish(report)
