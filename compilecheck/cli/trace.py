"""`compilecheck trace`."""

import math
import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..model.errors import UsageError, choose
from ..model.request import BACKENDS, DEFAULT_TIMEOUT, MODES, CompileOptions, Job, Limits, parse_size
from . import terminal

_FORMATS = ("text", "json")


def trace(
    targets: Annotated[
        list[str],
        typer.Argument(
            metavar="TARGET...",
            help="path/file.py:fn, package.module:fn, module:Class.method or an nn.Module.",
        ),
    ],
    specs: Annotated[
        list[str] | None,
        Option(
            "-i",
            "--input",
            metavar="SPEC",
            help="An argument: 'f32[4,8]', 'bf16[2,128]@cuda:grad', 'i64[16]:0..100', a Python literal, "
            "or name=SPEC. Repeats.",
        ),
    ] = None,
    inputs: Annotated[
        str | None, Option(metavar="SOURCE", help="module:factory, or a .pt file, that gives the arguments.")
    ] = None,
    backends: Annotated[
        list[str] | None,
        Option("--backend", metavar="NAME", help=f"One of {', '.join(BACKENDS)}. Repeats. Default: all."),
    ] = None,
    device: Annotated[
        str | None,
        Option("--device", metavar="DEVICE", help="Move the inputs and the module to cpu, cuda or cuda:N."),
    ] = None,
    dynamic: Annotated[
        bool | None,
        Option("--dynamic/--no-dynamic", help="Compile for any size, or for each size. Default: torch decides."),
    ] = None,
    mode: Annotated[str | None, Option("--mode", metavar="MODE", help=f"Inductor's mode: {', '.join(MODES)}.")] = None,
    python: Annotated[
        str | None, Option(metavar="PATH", help="Check with this interpreter, which needs only torch.")
    ] = None,
    timeout: Annotated[float, Option(metavar="SECONDS", help="Time allowed for each target.")] = DEFAULT_TIMEOUT,
    max_memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="Memory allowed for each target, such as 2G. Default: 90% of what is free."),
    ] = None,
    fail_on: Annotated[
        str, Option(metavar="SEVERITY", help="error or warning: what makes the exit status 1.")
    ] = "error",
    ignore: Annotated[list[str] | None, Option(metavar="RULE", help="Leave out this rule's findings. Repeats.")] = None,
    report_format: Annotated[str, Option("--format", metavar="FORMAT", help=f"{' or '.join(_FORMATS)}.")] = "text",
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="FILE", help="Write the report here instead of to standard output."),
    ] = None,
    verbose: Annotated[bool, Option("-v", "--verbose", help="Show torch's own errors too.")] = False,
) -> None:
    """Compile each target with fullgraph=True and name every cause of failure.

    This imports and runs the target's code. The exit status is 0 for a pass, 1 for findings, and 2 if a target
    could not be checked.
    """
    # Imported here so that --help does not wait for them.
    from ..engine.policy import Policy
    from ..engine.trace import trace as check_targets
    from ..model.events import Entered
    from ..model.specs import parse_device
    from ..render.literal import one_line

    if not (timeout > 0 and math.isfinite(timeout)):
        raise UsageError("--timeout must be a positive number of seconds.")
    choose("format", report_format, _FORMATS)
    terminal.require_writable(output)
    options = CompileOptions.validated(backends or BACKENDS, dynamic, mode)
    limits = Limits(timeout, parse_size(max_memory) if max_memory is not None else None)
    policy = Policy.validated(fail_on, ignore or ())
    device = parse_device(device) if device is not None else None
    jobs = [Job(target, os.getcwd(), options, tuple(specs or ()), inputs, device) for target in targets]

    with terminal.status_line() as show:

        def progress(job: Job, entered: Entered) -> None:
            position = f"[{jobs.index(job) + 1}/{len(jobs)}] " if len(jobs) > 1 else ""
            backend = f" under {entered.backend}" if entered.backend else ""
            show(one_line(f"{position}{job.target}: {entered.phase.value}{backend}"))

        report = check_targets(jobs, python, limits, policy, progress)

    if report_format == "json":
        from ..render import json_

        rendered = json_.render(report)
    else:
        from ..render import text

        fancy = output is None and terminal.is_fancy(sys.stdout)
        width = terminal.width() if output is None and sys.stdout.isatty() else text.PLAIN_WIDTH
        rendered = text.render(report, verbose=verbose, colour=fancy, width=width)
    terminal.deliver(rendered, output)
    raise typer.Exit(report.exit_status)
