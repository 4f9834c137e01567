import re
from collections.abc import Iterator

from packaging.version import Version

from ...environment.builds import series
from ...environment.facts import Environment, Installer, Python, Torch
from ...environment.log import Spot
from ...model.report import Finding
from ..rule import Family, Rule, Sign
from .fault import Fault, Remedy, found, sign
from .releases import LAST_TO_REFUSE_FREE_THREADING, OLDEST_FREE_THREADED_PYTHON, RELEASES, Series
from .shell import Shell
from .wanted import index_of

RULE = Rule(
    id="python-unsupported",
    family=Family.ENVIRONMENT,
    summary="This torch installs on this Python, but its `torch.compile` refuses to run there.",
    why="""
        Dynamo interprets bytecode, which changes with each Python, so torch's wheels for a new Python come out
        before Dynamo supports it. Older releases also refuse a free-threaded build.
    """,
    remedy="Upgrade torch, or use an older Python.",
    bad="RuntimeError: torch.compile is not supported on Python 3.14+",
    good="""
        sys.version_info = (3, 13, 2)
            raise RuntimeError("torch.compile is not supported on Python 3.14+")
    """,
)


def _inspect(environment: Environment) -> Iterator[Finding]:
    torch, python = environment.torch, environment.python
    if not (torch and python):
        return
    newest = newest_python(torch)
    if newest and series(python.version) > newest:
        source = "its source" if torch.refuses_python else "the table of releases"
        evidence = f"by {source}, torch {torch.version} compiles on Python {newest[0]}.{newest[1]} at the newest"
        yield found(RULE, f"`torch.compile` refuses Python {python.version}", _upgrade(environment), evidence)
    elif python.free_threaded and series(torch.version) <= LAST_TO_REFUSE_FREE_THREADING:
        evidence = f"Python {python.version} is built without the GIL, which torch {torch.version} refuses"
        yield found(RULE, "`torch.compile` refuses a free-threaded Python", _with_gil(environment), evidence)
    elif python.free_threaded and python.version < OLDEST_FREE_THREADED_PYTHON:
        evidence = f"a free-threaded Python has to be {OLDEST_FREE_THREADED_PYTHON} or newer"
        yield found(RULE, f"`torch.compile` refuses free-threaded {python.version}", _with_gil(environment), evidence)


def newest_python(torch: Torch) -> Series | None:
    if torch.refuses_python:
        return torch.refuses_python.major, torch.refuses_python.minor - 1
    release = RELEASES.get(series(torch.version))
    return release.newest_python if release else None


def _upgrade(environment: Environment, python: Python | None = None) -> Remedy:
    python, shell = python or environment.python, Shell(environment.host)
    able = (torch for torch, release in RELEASES.items() if python and release.newest_python >= series(python.version))
    first = next(able, None)
    if first is None:
        return Remedy("Use an older Python, or a newer torch once there is one that supports it.")
    requirement = f"torch>={first[0]}.{first[1]}"
    if environment.host.installer is Installer.CONDA:
        command = shell.conda("install", f"py{requirement}")
    else:
        command = shell.pip("install", requirement, *(index_of(environment.torch) if environment.torch else ()))
    return Remedy("Use an older Python, or upgrade torch:", command)


def _with_gil(environment: Environment) -> Remedy:
    return Remedy("Use the ordinary build of Python, or a newer Python and torch.")


def _refused(match: re.Match[str], spot: Spot, environment: Environment) -> Finding:
    remedy = _upgrade(environment, Python(Version(match[1] or match[2])))
    return found(RULE, f"this torch cannot compile on Python {match[1] or match[2]} or newer", remedy)


FAULT = Fault(
    RULE,
    _inspect,
    signs=(
        Sign(
            " supported ",
            r"(?:dynamo|torch\.compile) is not supported on Python (3\.\d\d)\+"
            r"|Python (3\.\d\d)\+ not yet supported for torch\.compile",
            _refused,
        ),
        sign(
            RULE,
            "gil disabled",
            r"not supported on Python.* built with GIL disabled",
            "this torch cannot compile on this free-threaded Python",
            _with_gil,
        ),
    ),
)
