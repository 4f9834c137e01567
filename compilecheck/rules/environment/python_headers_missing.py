import re
from collections.abc import Iterator

from ...environment.facts import Environment
from ...environment.log import Spot
from ...model.report import Finding
from ..rule import Family, Rule, Sign
from .fault import Fault, Remedy, found
from .shell import Shell

RULE = Rule(
    id="python-headers-missing",
    family=Family.ENVIRONMENT,
    summary="`Python.h` is not installed.",
    why="""
        Inductor's CPU kernels and triton's launchers are built as Python extensions. Linux distributions ship the
        headers in a package of their own. With triton, the traceback shows only a failed gcc command, whose
        `-lcuda` draws the eye; the real error is printed above it.
    """,
    remedy="Install the development package of this Python, such as `python3.12-dev`.",
    bad="/tmp/tmpa1b2/cuda_utils.c:5:10: fatal error: Python.h: No such file or directory",
    good="In file included from /usr/include/python3.12/Python.h:12,",
)

_MESSAGE = "`Python.h` is missing, so neither inductor nor triton can build anything"


def _inspect(environment: Environment) -> Iterator[Finding]:
    headers = environment.tools.python_headers
    if headers and not headers.works:
        yield found(RULE, _MESSAGE, _remedy(environment, None), headers.evidence)


def _remedy(environment: Environment, release: str | None) -> Remedy:
    shell, host = Shell(environment.host), environment.host
    if python := environment.python:
        release = f"{python.version.major}.{python.version.minor}"
    if host.conda_prefix:
        return Remedy("Install this Python again:", shell.conda("install", "--force-reinstall", f"python={release}"))
    command = shell.system_install(apt=f"python{release or 3}-dev", dnf=f"python{release or 3}-devel")
    if command and host.is_systems_python is not False:
        return Remedy("Install Python's development package:", command)
    return Remedy("Install this Python again with its `include` folder, which an embedded one lacks.")


def _not_found(match: re.Match[str], spot: Spot, environment: Environment) -> Finding:
    releases = (re.search(r"python(3\.\d\d?)\b", line, re.IGNORECASE) for line in (*spot.before(), *spot.after()))
    release = next(filter(None, releases), None)
    return found(RULE, _MESSAGE, _remedy(environment, release[1] if release else None))


_PATTERN = r"\bPython\.h(?:')?(?:: no such file| file not found)|include file:? 'Python\.h'"
FAULT = Fault(RULE, _inspect, signs=(Sign("python.h", _PATTERN, _not_found),))
