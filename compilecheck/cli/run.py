"""Defines the `compilecheck run` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..model.errors import UsageError
from ..model.request import Limits
from . import options
from .reporting import Destination


def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGS]...", help="The program. All that follows its name is passed on to it."),
    ],
    is_module: Annotated[bool, Option("-m", help="SCRIPT is the name of a module, as for python -m.")] = False,
    adapt: options.Adapt = None,
    python: Annotated[
        str | None, Option(metavar="PATH", help="Run it with this interpreter, which needs only torch.")
    ] = None,
    timeout: Annotated[
        float | None, Option("--timeout", metavar="SECONDS", help="Stop it after this long. Default: no limit.")
    ] = None,
    max_memory: Annotated[
        str | None, Option("--max-memory", metavar="SIZE", help="Stop it at this much, such as 2G. Default: no limit.")
    ] = None,
    fail_on: options.FailOn = None,
    select: options.Select = None,
    ignore: options.Ignore = None,
    baseline_file: options.Baseline = None,
    update_baseline: options.UpdateBaseline = False,
    statistics: options.Statistics = False,
    report_format: options.Format = "text",
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="FILE", help="Write the report here instead of to standard error."),
    ] = None,
    verbose: options.Verbose = 0,
) -> None:
    """Run a program unchanged, then report the graph breaks and recompiles of its own torch.compile calls.

    The exit status is 0 for a pass, 1 for findings, and 2 if the program failed or was interrupted.
    """
    from ..commands import run as engine
    from ..environment.interpreter import find_interpreter
    from ..runner.ranks import Launch
    from ..runner.signals import HeldSignals
    from ..settings.baseline import Baseline

    config, launch = options.settings(), Launch.current()
    if launch and launch.machines > 1:
        if update_baseline:
            raise UsageError("--update-baseline needs all the ranks on one machine.")
        if output and launch.machine:  # the machines may share a disk
            output = output.with_stem(f"{output.stem}-node{launch.machine}")
    destination = Destination(report_format, output, verbose > 0, baseline_file, on_stderr=True, statistics=statistics)
    policy, limits = config.policy(fail_on, ignore, select), Limits.validated(timeout, max_memory)
    baseline = Baseline.opened(baseline_file, Path.cwd(), command[1:], updating=update_baseline)
    packages = config.packages_to_adapt(adapt)
    program = engine.Program(find_interpreter(python), command[0], is_module, tuple(command[1:]), packages)
    with HeldSignals() as signals:
        report = engine.run(program, launch, limits, policy, signals)
        if isinstance(report, int):
            raise typer.Exit(report)
        destination.finish(report, policy, baseline)
