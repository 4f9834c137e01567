"""Defines how a rule recognises its graph breaks and words its findings."""

from collections.abc import Callable
from dataclasses import dataclass

from ..rule import Rule
from .site import Site


def _never(site: Site) -> bool:
    return False


def _do_it_once(site: Site) -> str:
    where = f"`{site.frame.function.partition('.<')[0]}`" if site.frame else "the compiled code"
    return f"Do this once, at import or in `__init__`, and let {where} read the stored result."


@dataclass(frozen=True)
class BreakKind:
    rule: Rule
    describe: Callable[[Site], str]
    """Returns the rest of a sentence whose subject is the user's call, such as "starts a process"."""
    remedy: Callable[[Site], str] = _do_it_once
    """Returns the remedy for a graph break that wrapping or hoisting a whole function does not remove."""
    calls: tuple[str, ...] = ()
    """A call into one of these modules, classes or functions, given by dotted name, is this kind of graph break."""
    handles: tuple[str, ...] = ()
    """An otherwise unexplained operation on an instance of one of these classes is this kind of graph break."""
    matches: Callable[[Site], bool] = _never
    launches: Callable[[Site], bool] = _never
    """Returns whether the call hands tensors to a kernel, so that it has to be wrapped and cannot be hoisted."""
    can_be_hoisted: bool = True
