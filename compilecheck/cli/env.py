"""Defines the `compilecheck env` command."""

from typing import Annotated

from typer import Option

from ..model.errors import UsageError
from ..model.request import Limits
from . import options, reporting
from .reporting import Destination


def env(
    quick: Annotated[bool, Option("--quick", help="Only read files: import neither torch nor triton.")] = False,
    source: Annotated[
        str | None,
        Option(
            "--from", metavar="FILE", help="Judge a pasted pip, uv or conda list, or collect_env. - is standard input."
        ),
    ] = None,
    python: Annotated[str | None, Option(metavar="PATH", help="Examine this interpreter, or environment.")] = None,
    timeout: options.Timeout = None,
    max_memory: options.MaxMemory = None,
    fail_on: options.FailOn = None,
    select: options.Select = None,
    ignore: options.Ignore = None,
    report_format: options.Format = "text",
    output: options.Output = None,
    verbose: options.Verbose = 0,
) -> None:
    """Find what stops this environment from compiling, and the command that fixes it.

    Nothing is changed. The exit status is 0 for a pass, 1 for findings, and 2 if it could not be checked.
    """
    from ..commands import env as engine
    from ..environment.described import LARGEST_LISTING
    from ..environment.interpreter import find_interpreter
    from ..render.literal import one_line
    from . import pasting

    config = options.settings()
    destination = Destination(report_format, output, verbose > 0, config.baseline)
    limits, policy = Limits.validated(timeout, max_memory), config.policy(fail_on, ignore, select)
    chosen = python or config.python
    if source is not None:
        if python is not None:
            raise UsageError("--from and --python each name an environment; give one of them.")
        with pasting.opened(source, LARGEST_LISTING, destination.output) as chunks:
            report = engine.judge_listing(chunks, pasting.name_of(source), policy)
    elif quick:
        report = engine.judge_files(find_interpreter(chosen), policy)
    else:
        from ..commands.env_probes import judge_by_running

        with reporting.status_line() as show:
            report = judge_by_running(find_interpreter(chosen), limits, policy, lambda step: show(one_line(str(step))))
    destination.finish(report)
