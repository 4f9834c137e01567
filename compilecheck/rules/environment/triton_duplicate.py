from collections.abc import Iterator

from ...environment.facts import Environment, Provider
from ...model.report import Finding
from ..rule import Family, Rule
from .fault import Fault, Remedy, found, sign
from .wanted import replace_triton

RULE = Rule(
    id="triton-duplicate",
    family=Family.ENVIRONMENT,
    summary="Several distributions have installed their files into the one `triton` folder.",
    why="""
        `triton`, `pytorch-triton`, `triton-rocm`, `triton-xpu`, `triton-windows` and others all install the package
        `triton`, and no installer objects. The last one overwrites the files they share, and the rest stay behind.
        Uninstalling either then deletes most of the other, which is still listed as installed.
    """,
    remedy="Uninstall all of them, delete the `triton` folder that is left, and install the one that torch asks for.",
    bad="ImportError: cannot import name 'intel' from 'triton._C.libtriton'",
    good="Requirement already satisfied: triton==3.3.1 in ./venv/lib/python3.12/site-packages",
)


def _inspect(environment: Environment) -> Iterator[Finding]:
    providers = environment.providers_in_use
    if len(providers) < 2:
        return
    names = " and ".join(map(str, providers))
    evidence = [_share(provider) for provider in providers if provider.recorded]
    if not environment.is_local:
        evidence = [f"{names} are listed; whichever was installed last has overwritten the other's files"]
    message = f"{names} {'both' if len(providers) == 2 else 'all'} provide `triton`"
    yield found(RULE, message, replace_triton(environment), *evidence)


def _share(provider: Provider) -> str:
    return f"{provider}: {provider.intact} of its {provider.recorded} Python files are as it installed them"


def _remedy(environment: Environment) -> Remedy:
    return replace_triton(environment, from_scratch=True)


FAULT = Fault(
    RULE,
    _inspect,
    signs=(
        sign(
            RULE,
            "triton._c.libtriton",
            r"cannot import name '(\w+)' from 'triton\._C\.libtriton",
            "triton's Python files ask for `{0}`, which its compiled part lacks: they come from different installs",
            _remedy,
        ),
    ),
)
