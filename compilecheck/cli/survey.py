"""Defines the `compilecheck survey` command."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..model.errors import UsageError
from ..model.request import Limits, parse_size
from . import options
from .reporting import Destination

_MOST_DEFAULT_WORKERS = 8


def survey(
    package: Annotated[str, typer.Argument(metavar="PACKAGE", help="The name that the package is imported by.")],
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="A test suite or a script that calls it.")
    ] = None,
    record: Annotated[Path | None, Option(metavar="DIR", help="Keep the recorded calls in this folder.")] = None,
    recorded: options.From = None,
    workers: Annotated[
        int | None,
        Option("-j", "--jobs", metavar="N", min=1, help="Check this many at once. Default: the cores, at most 8."),
    ] = None,
    max_disk: Annotated[
        str, Option("--max-disk", metavar="SIZE", help="Disk space for the calls. One call may take an eighth.")
    ] = "2G",
    adapt: options.Adapt = None,
    backends: options.Backends = None,
    device: options.Device = None,
    dynamic: options.Dynamic = None,
    mode: options.Mode = None,
    quick: options.Quick = False,
    python: Annotated[
        str | None, Option(metavar="PATH", help="Check with this interpreter. Default: the one that the command ran.")
    ] = None,
    timeout: Annotated[
        float | None,
        Option(
            "--timeout",
            metavar="SECONDS",
            help="Time allowed for the command, and for each check. Default: no limit, and 600.",
        ),
    ] = None,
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
    """Record the calls that a command makes to a package's kernels, and check each kernel.

    For example: compilecheck survey mypkg -- pytest tests. This imports every module of the package. The exit status is
    0 for a pass, 1 for findings, and 2 if the command failed, no kernel was called or one could not be checked.
    """
    # Imported here so that --help does not wait for them.
    from ..commands.survey import survey as check_kernels
    from ..commands.survey_recording import CommandRun
    from ..commands.survey_recording import record as record_calls
    from ..model.recorded import RecordingPlan
    from ..model.report import Survey
    from ..settings.baseline import Baseline
    from ..settings.calls_folder import CallsFolder
    from ..settings.config import Target
    from . import jobs

    _validate(package, command, record, recorded)
    config = options.settings()
    destination = Destination(report_format, output, verbose > 0, baseline_file, statistics=statistics)
    limits = Limits.validated(config.timeout if timeout is None else timeout, max_memory)
    policy, most_bytes = config.policy(fail_on, ignore, select), parse_size(max_disk)
    baseline = Baseline.opened(baseline_file, Path.cwd(), updating=update_baseline)
    compiling = jobs.compile_options(config, backends, dynamic, mode, quick)
    template = jobs.job_for(Target(package), Path.cwd(), compiling, device, True, config.packages_to_adapt(adapt))
    workers = workers or min(os.cpu_count() or 1, _MOST_DEFAULT_WORKERS)
    with tempfile.TemporaryDirectory(prefix="compilecheck-", ignore_cleanup_errors=True) as scratch:
        if recorded:
            recording, run = CallsFolder.existing(recorded).of_package(package).read(), CommandRun(Survey(package))
        else:
            folder = CallsFolder.for_recording(record or Path(scratch, "calls"), package)
            folder.read()  # a damaged folder is refused before the command runs
            place, name = str(folder.path.absolute()), folder.new_run()
            plan = RecordingPlan(package, place, name, most_bytes, compiling, template.adapt, limits.seconds)
            run = record_calls(command or (), plan, Path(scratch), Limits.validated(timeout, None))
            folder.tidy(name)
            recording = folder.read(name)
        report = check_kernels(recording, run, template, python, limits, policy, workers, _show_progress)
    destination.finish(report, policy, baseline)


def _validate(package: str, command: list[str] | None, record: Path | None, recorded: Path | None) -> None:
    if not all(part.isidentifier() for part in package.split(".")):
        raise UsageError(f"`{package}` is not the name of a package. Give the name that you import it by.")
    if package.partition(".")[0] in ("torch", "compilecheck", *sys.stdlib_module_names):
        raise UsageError(f"`{package}` cannot be surveyed. Give the package that has the kernels.")
    if recorded and (command or record):
        raise UsageError("--from checks calls that are already recorded, so it takes no command and no --record.")
    if not (recorded or command):
        raise UsageError(f"give a command, as in `compilecheck survey {package} -- pytest`, or --from DIR.")


def _show_progress(done: int, total: int, function: str) -> None:
    from ..render.literal import one_line

    print(f"[{done}/{total}] checked {one_line(function)}", file=sys.stderr, flush=True)
