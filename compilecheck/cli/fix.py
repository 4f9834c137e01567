"""`compilecheck fix`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..model.request import CompileOptions, Job
from . import options, terminal
from .reporting import Destination


def fix(
    target: Annotated[
        str,
        typer.Argument(
            metavar="TARGET", help="path/file.py:fn, package.module:fn, module:Class.method or an nn.Module."
        ),
    ],
    write: Annotated[bool, Option("--write", help="Apply the change instead of only showing it.")] = False,
    plain: Annotated[
        bool, Option("--plain-torch", help="Write code that needs only torch, and not compilecheck.")
    ] = False,
    specs: options.Specs = None,
    inputs: options.Inputs = None,
    backends: options.Backends = None,
    device: options.Device = None,
    dynamic: options.Dynamic = None,
    python: options.Python = None,
    timeout: options.Timeout = None,
    max_memory: options.MaxMemory = None,
    fail_on: options.FailOn = None,
    ignore: options.Ignore = None,
    report_format: options.Format = None,
    output: options.Output = None,
    verbose: options.Verbose = False,
) -> None:
    """Show, or apply, a proved change that makes the target compile.

    This imports and runs the target's code many times. The exit status is 0 if the target passes as the files now are,
    1 if there is a change to apply or findings remain, and 2 if it could not be checked.
    """
    # Imported here so that --help does not wait for them.
    from ..engine.config import Target, load_config
    from ..fix.run import fix as mend
    from ..model.specs import parse_device
    from ..render.literal import one_line

    config = load_config(Path.cwd())
    destination = Destination(report_format or config.format, output or config.output, verbose)
    limits, policy = config.limits(timeout, max_memory), config.policy(fail_on, ignore)
    backends = backends or list(config.backends)
    mode = config.mode if "inductor" in backends else None
    compiling = CompileOptions.validated(backends, config.dynamic if dynamic is None else dynamic, mode)
    chosen = Target(target, tuple(specs or ()), inputs)
    if not (specs or inputs) and config.folder == Path.cwd():
        chosen = next((one for one in config.targets if one.target == target), chosen)
    device = parse_device(device) if device is not None else config.device
    job = Job(target, str(Path.cwd()), compiling, chosen.input, chosen.inputs, device)

    with terminal.status_line() as show:
        report = mend(
            job,
            python or config.python,
            limits,
            policy,
            lambda doing: show(one_line(f"{target}: {doing}")),
            write=write,
            plain=plain,
        )
    destination.finish(report)
