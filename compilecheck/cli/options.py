"""Defines the options that several commands share, and their defaults from `[tool.compilecheck]`."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..model.request import BACKENDS, DEFAULT_TIMEOUT, FORMATS, MODES

if TYPE_CHECKING:
    from ..settings.config import Config

_OF_A_REPORT = ("report_format", "output")
_OF_A_WORKER = ("timeout", "max_memory")
_OF_A_TARGET = (*_OF_A_REPORT, *_OF_A_WORKER, "python", "device", "dynamic", "grad")
_FROM_SETTINGS = {
    "env": (*_OF_A_REPORT, *_OF_A_WORKER),
    "trace": (*_OF_A_TARGET, "backends", "quick", "baseline_file"),
    "fix": (*_OF_A_TARGET, "backends"),
    "bench": _OF_A_TARGET,
    "survey": (*_OF_A_REPORT, "max_memory", "python", "dynamic", "backends", "quick", "baseline_file"),
    "run": (*_OF_A_REPORT, "python", "baseline_file"),
}


@functools.cache
def settings() -> "Config":
    from ..settings.config import load_config

    return load_config(Path.cwd())


def default_map() -> dict[str, dict[str, Callable[[], object]]]:
    """Return Click's defaults for each command. They are functions, so that `--help` reads no settings."""

    def setting(option: str) -> object:
        return getattr(settings(), {"report_format": "format", "baseline_file": "baseline"}.get(option, option))

    return {
        name: {option: functools.partial(setting, option) for option in options}
        for name, options in _FROM_SETTINGS.items()
    }


def _start_logging(verbosity: int) -> int:
    if verbosity > 1:
        logging.basicConfig(format="%(relativeCreated)7.0f ms  %(name)s: %(message)s")
        logging.getLogger("compilecheck").setLevel(logging.DEBUG)
    return verbosity


Target = Annotated[
    str, Argument(metavar="TARGET", help="path/file.py:fn, package.module:fn, module:Class.method or an nn.Module.")
]
Mode = Annotated[str | None, Option("--mode", metavar="MODE", help=f"Inductor's mode: {', '.join(MODES)}.")]
Timeout = Annotated[
    float | None,
    Option(
        "--timeout", metavar="SECONDS", help=f"Time allowed for each target or probe. Default: {DEFAULT_TIMEOUT:g}."
    ),
]
MaxMemory = Annotated[
    str | None,
    Option("--max-memory", metavar="SIZE", help="Memory allowed for each, such as 2G. Default: 90% of what is free."),
]
FailOn = Annotated[
    str | None,
    Option("--fail-on", metavar="SEVERITY", help="error (the default) or warning: what makes the exit status 1."),
]
Ignore = Annotated[
    list[str] | None, Option("--ignore", metavar="RULE", help="Leave out this rule's findings. Repeats.")
]
Select = Annotated[
    list[str] | None,
    Option("--select", metavar="RULE", help="Report only this rule, or this family such as `correctness`. Repeats."),
]
Statistics = Annotated[bool, Option("--statistics", help="Show how many findings each rule has, and not each one.")]
Baseline = Annotated[Path | None, Option("--baseline", metavar="FILE", help="Let the findings in this file pass.")]
UpdateBaseline = Annotated[bool, Option("--update-baseline", help="Write the findings to the baseline.")]
Format = Annotated[
    str, Option("--format", metavar="FORMAT", show_default=False, help=f"One of {', '.join(FORMATS)}. Default: text.")
]
Output = Annotated[
    Path | None, Option("-o", "--output", metavar="FILE", help="Write the report here instead of to standard output.")
]
Verbose = Annotated[
    int,
    Option(
        "-v",
        "--verbose",
        count=True,
        show_default=False,
        callback=_start_logging,
        help="Show torch's own errors too. -vv adds a debug log.",
    ),
]
Specs = Annotated[
    list[str] | None,
    Option(
        "-i",
        "--input",
        metavar="SPEC",
        help="An argument: 'f32[4,8]', 'bf16[2,128]@cuda:grad', 'i64[16]:0..100', a Python literal, "
        "or name=SPEC. Repeats.",
    ),
]
Inputs = Annotated[
    str | None, Option(metavar="SOURCE", help="module:factory, or a .pt file, that gives the arguments.")
]
From = Annotated[
    Path | None, Option("--from", metavar="DIR", help="Take the calls that a survey recorded in this folder.")
]
Autocast = Annotated[str | None, Option("--autocast", metavar="DTYPE", help="Run under torch.autocast: bf16 or f16.")]
Backends = Annotated[
    list[str] | None,
    Option("--backend", metavar="NAME", help=f"One of {', '.join(BACKENDS)}. Repeats. Default: all."),
]
Device = Annotated[
    str | None,
    Option("--device", metavar="DEVICE", help="Move the inputs and the module to cpu, cuda or cuda:N."),
]
Dynamic = Annotated[
    bool | None,
    Option("--dynamic/--no-dynamic", help="Compile for any size, or for each size. Default: torch decides."),
]
Python = Annotated[str | None, Option(metavar="PATH", help="Check with this interpreter, which needs only torch.")]
Adapt = Annotated[
    list[str] | None,
    Option("--adapt", metavar="PACKAGE", help="Make this package compile, as compilecheck.adapt does. Repeats."),
]
Grad = Annotated[
    bool,
    Option(
        "--grad/--no-grad",
        show_default=False,
        help="Run backward too, if there is one, or under torch.no_grad(). Default: --grad.",
    ),
]
Quick = Annotated[
    bool,
    Option("--quick/--audit", show_default=False, help="Skip the audit of kernels, or run it. Default: --audit."),
]
