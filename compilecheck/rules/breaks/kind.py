"""How a rule about graph breaks recognises its breaks and words its findings."""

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
    deed: Callable[[Site], str]
    """Continues a sentence whose subject is the user's call: "starts a process"."""
    remedy: Callable[[Site], str] = _do_it_once
    """For a break that wrapping or hoisting a whole function does not remove."""
    calls: tuple[str, ...] = ()
    """Modules, classes and functions, by dotted name, a call into which is this kind of break."""
    handles: tuple[str, ...] = ()
    """Classes that make an otherwise unexplained operation on them this kind of break."""
    matches: Callable[[Site], bool] = _never
    launches: Callable[[Site], bool] = _never
    """Whether it hands tensors to a kernel, so that it has to be wrapped and cannot be hoisted."""
    can_be_hoisted: bool = True
