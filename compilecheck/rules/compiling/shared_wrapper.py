from collections.abc import Sequence

from ...model.events import Event, LimitReached, each
from ...model.report import Finding
from ..paths import location_in
from ..rule import Family, Rule, Strategy

RULE = Rule(
    id="shared-wrapper",
    family=Family.COMPILING,
    strategies=(Strategy.OWN_CODE,),
    summary="Functions under one decorator have used up the recompile limit that they share.",
    why="""
        Dynamo keeps graphs, and counts recompiles, per code object. Every function that a decorator wraps gets
        the same code object, its wrapper's. The ninth to be compiled fails although nothing recompiled and
        nothing broke the graph, and the reason that torch logs is about another function's guards.
    """,
    remedy="""
        Give each wrapper a code object of its own: decorate it with `@compilecheck.with_own_code`, or set
        `wrapper.__code__ = wrapper.__code__.replace()`.
    """,
    bad="""
        import torch

        def in_float32(function):
            def wrapper(x):
                return function(x.float()).to(x.dtype)
            return wrapper

        *others, fn = [in_float32(getattr(torch, name)) for name in
                       "sin cos tan exp abs neg relu tanh sigmoid".split()]
        for other in others:
            torch.compile(other, backend="eager")(torch.ones(4))
    """,
    good="""
        import torch

        def in_float32(function):
            def wrapper(x):
                return function(x.float()).to(x.dtype)
            wrapper.__code__ = wrapper.__code__.replace()
            return wrapper

        *others, fn = [in_float32(getattr(torch, name)) for name in
                       "sin cos tan exp abs neg relu tanh sigmoid".split()]
        for other in others:
            torch.compile(other, backend="eager")(torch.ones(4))
    """,
)

_NAMES_SHOWN = 8


def findings(events: Sequence[Event]) -> list[Finding]:
    hits = {hit.wrapper: hit for hit in each(events, LimitReached) if hit.sharers}
    return [_finding(hit) for hit in hits.values()]


def _finding(hit: LimitReached) -> Finding:
    names = list(dict.fromkeys(hit.sharers))
    listing = ", ".join(f"`{name}`" for name in names[:_NAMES_SHOWN]) + (
        " and more" if len(names) > _NAMES_SHOWN else ""
    )
    inner = str(hit.wrapper).rpartition(".")[2]
    if hit.frame and hit.frame.function == hit.wrapper:
        remedy = (
            f"Give `{inner}` its own code: decorate it with `@compilecheck.with_own_code`, or set "
            f"`{inner}.__code__ = {inner}.__code__.replace()` before it is returned."
        )
    else:  # the wrapper is torch's or a library's
        remedy = "Compile each through a plain function of its own, which then has its own code object."
    consequence = ", so the next runs uncompiled" if hit.silent else ""
    return Finding(
        RULE.id,
        RULE.severity,
        f"{len(hit.sharers)} functions share the code of `{hit.wrapper}`, "
        f"and have used up its limit of {hit.limit} compiles{consequence}",
        remedy,
        location_in((), hit.frame),
        notes=(f"They are {listing}.",) if len(names) > 1 else (),
        backend=hit.backend,
    )
