from ..rule import Family, Rule, Strategy
from .kind import BreakKind
from .site import Site

RULE = Rule(
    id="side-effect",
    family=Family.BREAKS,
    strategies=(Strategy.SKIP_EFFECT,),
    summary="The traced code prints, logs, warns or reads the clock.",
    why="A graph holds only tensor operations, so Dynamo would have to drop the effect without telling you.",
    remedy="""
        Skip it while compiling with `if not torch.compiler.is_compiling():`, or move it to the caller.
        Either way it no longer happens inside compiled calls.
    """,
    bad="""
        import logging

        log = logging.getLogger(__name__)

        def fn(x):
            log.info("width %d", x.shape[-1])
            return x.softmax(-1)
    """,
    good="""
        import logging
        import torch

        log = logging.getLogger(__name__)

        def fn(x):
            if not torch.compiler.is_compiling():
                log.info("width %d", x.shape[-1])
            return x.softmax(-1)
    """,
)

_EFFECTS = {
    "uses a logger": ("logging", "syslog", "loguru", "structlog"),
    "issues a warning": ("warnings", "_warnings", "_py_warnings"),
    "writes to the console": (
        "builtins.print", "builtins.input", "sys.stdout", "sys.stderr", "pprint", "traceback", "tqdm",
    ),
    "reads or waits for the clock": (
        "time", "timeit", "datetime.datetime.now", "datetime.datetime.utcnow", "datetime.date.today",
    ),
}  # fmt: skip


def _describe(site: Site) -> str:
    effects = (effect for name in site.names_called for effect, names in _EFFECTS.items() if name.startswith(names))
    return next(effects, "has an effect outside the graph")


def _remedy(site: Site) -> str:
    return (
        "Put it under `if not torch.compiler.is_compiling():`, or move it to the caller. Compiled calls then skip it."
    )


KIND = BreakKind(
    RULE,
    describe=_describe,
    remedy=_remedy,
    calls=tuple(name for names in _EFFECTS.values() for name in names),
    can_be_hoisted=False,
)
