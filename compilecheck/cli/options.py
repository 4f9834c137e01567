"""The options that several commands share. `None` leaves the choice to `[tool.compilecheck]`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..model.request import BACKENDS, DEFAULT_TIMEOUT, FORMATS, MODES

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
Baseline = Annotated[Path | None, Option("--baseline", metavar="FILE", help="Let the findings in this file pass.")]
UpdateBaseline = Annotated[bool, Option("--update-baseline", help="Write the findings to the baseline.")]
Format = Annotated[
    str | None, Option("--format", metavar="FORMAT", help=f"One of {', '.join(FORMATS)}. Default: text.")
]
Output = Annotated[
    Path | None, Option("-o", "--output", metavar="FILE", help="Write the report here instead of to standard output.")
]
Verbose = Annotated[bool, Option("-v", "--verbose", help="Show torch's own errors too.")]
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
Grad = Annotated[
    bool | None,
    Option("--grad/--no-grad", help="Run backward too, if there is one, or under torch.no_grad(). Default: --grad."),
]
