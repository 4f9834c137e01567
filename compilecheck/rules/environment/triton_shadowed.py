import os
from collections.abc import Iterator

from ...environment.facts import Environment, Package
from ...model.report import Finding, Severity
from ..rule import Family, Rule
from .fault import Fault, Remedy, found, sign
from .shell import Shell
from .wanted import replace_triton

RULE = Rule(
    id="triton-shadowed",
    family=Family.ENVIRONMENT,
    summary="`import triton` loads something else: a file of yours, or what an uninstall left behind.",
    why="""
        Dynamo imports triton if anything of that name can be imported, on a CPU build too. A script's folder comes
        first on the path, so a `triton.py` there wins. A `triton` folder with no `__init__.py`, as an uninstall
        leaves one, imports as an empty package.
    """,
    remedy="Rename your file or folder. Delete leftovers, and install triton again if you need it.",
    bad="AttributeError: module 'triton' has no attribute 'language'",
    good="AttributeError: module 'my_triton' has no attribute 'language'",
)


def _inspect(environment: Environment) -> Iterator[Finding]:
    package, providers = environment.package, environment.providers_in_use
    if package is None:
        return
    loads = f"`import triton` would load {package.path}"
    hidden = [f"it hides {provider}" for provider in environment.providers if provider not in providers]
    damaged = [
        f"{provider.absent} of the {provider.recorded} Python files of {provider} are gone"
        for provider in providers[:1]
        if provider.absent
    ]
    if not package.is_whole and not package.is_installed:
        message = f"`{os.path.basename(package.path)}` is imported in place of triton"
        yield found(RULE, message, _rename(environment, package), loads, *hidden)
    elif not package.is_whole:
        yield found(RULE, "only leftovers of triton are installed", _clear(environment, package), loads, *damaged)
    elif damaged:
        yield found(RULE, "part of triton has been deleted", replace_triton(environment), *damaged)
    elif hidden and not providers:
        remedy = Remedy("If that is not meant, take its folder off PYTHONPATH, or run from another folder.")
        message = "a copy of triton that no installer knows is imported"
        yield found(RULE, message, remedy, loads, *hidden, severity=Severity.WARNING)


def _rename(environment: Environment, package: Package) -> Remedy:
    folder, name = os.path.split(package.path)
    command = Shell(environment.host).move(package.path, os.path.join(folder, f"my_{name}"))
    return Remedy("Give it another name, and change your imports of it to match:", command)


def _clear(environment: Environment, package: Package) -> Remedy:
    if environment.providers or (environment.torch and environment.torch.is_for_gpu):
        return replace_triton(environment)
    return Remedy("Delete them; a CPU build needs no triton:", Shell(environment.host).remove_folder(package.path))


def _look(environment: Environment) -> Remedy:
    advice = "Rename any `triton.py` or `triton/` beside your script. Run this from its folder, to see what is loaded:"
    return Remedy(advice, "compilecheck env --quick")


_SAYS = "what `import triton` loaded is not triton, or only its leftovers"
FAULT = Fault(
    RULE,
    _inspect,
    signs=(
        sign(
            RULE,
            "has no attribute",
            r"module 'triton' has no attribute '(language|jit|__version__|Config|autotune|cdiv)'",
            _SAYS,
            _look,
        ),
        sign(RULE, "is not a package", r"'triton' is not a package", _SAYS, _look),
        sign(
            RULE,
            "cannot import name",
            r"from 'triton(\.(?!_C)\w+)*' \((unknown location|.*[/\\]triton\.py)\)",
            _SAYS,
            _look,
        ),
        sign(RULE, "partially initialized", r"partially initialized module 'triton'", _SAYS, _look),
    ),
)
