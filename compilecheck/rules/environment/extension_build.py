import dataclasses
import itertools
import re

from ...environment.facts import Environment
from ...environment.log import Spot, frames_in
from ...model.report import Finding
from ..paths import location_in
from ..rule import Family, Rule, Sign
from .fault import Fault, Remedy, found

RULE = Rule(
    id="extension-build",
    family=Family.ENVIRONMENT,
    summary="`load_inline`, `load` or a `setup.py` could not build its extension.",
    why="""
        The compiler's first error is buried in ninja's output, and the later ones mostly follow from it. Two come from
        `load_inline` itself: given `functions=[...]`, it writes the `PYBIND11_MODULE` block, and that block sees only
        what `cpp_sources` declares.
    """,
    remedy="""
        Give either `functions=[...]` or your own `PYBIND11_MODULE`, never both. Declare in `cpp_sources` each function
        that `cuda_sources` defines. Otherwise fix the first error.
    """,
    bad="""
        RuntimeError: Error building extension 'blend': [1/2] c++ -c main.cpp -o main.o
        main.cpp:4:1: error: redefinition of 'PyObject* PyInit_blend()'
    """,
    good="Building extension module blend...",
)

_COMPILER_ERROR = re.compile(
    r"[\d)]:? ?(?:fatal )?error(?: C\d+)?: *(.*)|(undefined reference to .*)|(killed signal .*)", re.I
)
_LINES_SEARCHED = 400
_KNOWN = (
    (
        r"redefinition of .*(pyinit_|pybind11_)|multiple definition of .*pyinit_",
        "it defines its Python module twice",
        "Give `load_inline` either `functions=[...]` or your own `PYBIND11_MODULE`, not both.",
    ),
    (
        r"was not declared in this scope|use of undeclared identifier",
        "it uses a name that is not declared",
        "Declare it first. Each name in `functions=[...]` needs a declaration in `cpp_sources`, "
        "even if `cuda_sources` defines it.",
    ),
    (r"killed signal", "the compiler was killed, usually for lack of memory", "Build with `MAX_JOBS=1`."),
)


def _failed(match: re.Match[str], spot: Spot, environment: Environment) -> Finding:
    after = list(itertools.islice(spot.after(), _LINES_SEARCHED))
    before = list(itertools.islice(spot.before(), _LINES_SEARCHED))[::-1]  # where verbose=True prints it
    errors = [line.strip() for line in (*after, *before, spot.line) if _COMPILER_ERROR.search(line)]
    name = match.groupdict().get("name")
    message = f"the extension `{name}` does not build" if name else "an extension does not build"
    advice = "Fix the compiler's first error." if errors else "Build with `verbose=True` to see the compiler's error."
    for pattern, cause, remedy in _KNOWN:
        if errors and re.search(pattern, errors[0], re.IGNORECASE):
            message, advice = f"{message}: {cause}", remedy
    finding = found(RULE, message, Remedy(advice), *(error[:300] for error in errors[:1]))
    return dataclasses.replace(finding, location=location_in(frames_in(spot.traceback)))


def _defined_twice(match: re.Match[str], spot: Spot, environment: Environment) -> Finding:
    return found(RULE, f"the extension `{match[1]}` does not build: {_KNOWN[0][1]}", Remedy(_KNOWN[0][2]))


def _no_module(match: re.Match[str], spot: Spot, environment: Environment) -> Finding:
    advice = "Give `functions=[...]`, or name your `PYBIND11_MODULE` with `TORCH_EXTENSION_NAME`."
    return found(RULE, f"the extension `{match[1]}` was built without a Python module of that name", Remedy(advice))


FAULT = Fault(
    RULE,
    signs=(
        Sign("error building extension", r"error building extension '(?P<name>\w+)'", _failed),
        Sign("error compiling objects", "error compiling objects for extension", _failed),
        Sign("pyinit_", r"error: redefinition of .*PyInit_(\w+)", _defined_twice),
        Sign("pyinit_", r"does not define module export function \(PyInit_(\w+)\)", _no_module, ("cpp_extension",)),
    ),
    follows_from=(
        "compiler-missing",
        "python-headers-missing",
        "build-tool-missing",
        "cuda-toolchain",
        "rocm-toolchain",
    ),
)
