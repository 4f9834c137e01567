"""Defines the `compilecheck fix` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ..model.request import Limits
from . import options, reporting
from .reporting import Destination


def fix(
    target: options.Target,
    write: Annotated[bool, Option("--write", help="Apply the change instead of only showing it.")] = False,
    plain: Annotated[
        bool, Option("--plain-torch", help="Write code that needs only torch, and not compilecheck.")
    ] = False,
    cost: Annotated[
        bool,
        Option("--cost", help="Also time it, and switch ops that lose time in dispatch to compilecheck.custom_op."),
    ] = False,
    specs: options.Specs = None,
    inputs: options.Inputs = None,
    recorded: options.From = None,
    grad: options.Grad = True,
    autocast: options.Autocast = None,
    backends: options.Backends = None,
    device: options.Device = None,
    dynamic: options.Dynamic = None,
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
    """Show, or apply, a proved change that makes the target compile.

    This imports and runs the target's code many times. The exit status is 0 if the target passes as the files now are,
    1 if there is a change to apply or findings remain, and 2 if it could not be checked.
    """
    # Imported here so that --help does not wait for them.
    from ..fixing.run import fix as fix_target
    from ..render.literal import one_line
    from . import jobs

    config = options.settings()
    destination = Destination(report_format, output, verbose > 0)
    limits, policy = Limits.validated(timeout, max_memory), config.policy(fail_on, ignore, select)
    compiling = jobs.compile_options(config, backends, dynamic)
    # The settings' `adapt` is left out, since the changed code has to compile without compilecheck's commands.
    job = jobs.job_for(
        jobs.named_target(config, target, specs, inputs, recorded), Path.cwd(), compiling, device, grad, adapt=()
    )

    (job,) = jobs.with_inputs([job], recorded, autocast)
    with reporting.status_line(in_logs_too=True) as show:
        report = fix_target(
            job,
            python,
            limits,
            policy,
            lambda doing: show(one_line(f"{target}: {doing}")),
            write=write,
            plain=plain,
            cost=cost,
        )
    destination.finish(report)
