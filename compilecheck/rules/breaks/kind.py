"""How a rule about graph breaks recognises its breaks and words its findings."""

from collections.abc import Callable
from dataclasses import dataclass

from ...model.report import Boundary, Change
from ..rule import Rule
from .site import Site


def _never(site: Site) -> bool:
    return False


@dataclass(frozen=True)
class BreakKind:
    rule: Rule
    deed: Callable[[Site], str]
    """Continues a sentence whose subject is the user's call: "starts a process"."""
    remedy: Callable[[Site, Boundary | None], str]
    calls: tuple[str, ...] = ()
    """Modules, classes and functions, by dotted name, a call into which is this kind of break."""
    handles: tuple[str, ...] = ()
    """Classes that make an otherwise unexplained operation on them this kind of break."""
    matches: Callable[[Site], bool] = _never
    launches: Callable[[Site], bool] = _never
    """Whether it hands tensors to a kernel, so that it has to be wrapped and cannot be hoisted."""
    can_be_hoisted: bool = True


def wrapping(site: Site, boundary: Boundary) -> str:
    name = boundary.function
    if boundary.action is Change.WRAP:
        return (
            f"Make `{name}` a custom op: annotate its parameters, "
            f'add `@torch.library.custom_op("{_namespace(boundary)}::{name}", '
            f"mutates_args=...)` naming the tensors it writes, and describe its outputs with `@{name}.register_fake`."
        )
    return (
        f"Move the launch in `{name}` into a function of its own that takes tensors, and make that a custom op "
        "with `torch.library.custom_op` and `register_fake`. Leave the torch operations around it outside."
    )


def hoisting(site: Site, boundary: Boundary | None) -> str:
    if boundary and boundary.action is Change.HOIST:
        name = site.spelling_of(boundary) or boundary.function.removesuffix(".__init__")
        return f"Call `{name}` once, at import or in `__init__`, and let the compiled code read the stored result."
    where = f"`{site.frame.function}`" if site.frame else "the compiled code"
    return f"Do this once, at import or in `__init__`, and let {where} read the stored result."


def wrapping_or_hoisting(site: Site, boundary: Boundary | None) -> str:
    if boundary and boundary.action in (Change.WRAP, Change.WRAP_PART):
        return wrapping(site, boundary)
    return hoisting(site, boundary)


def building_once(site: Site, boundary: Boundary | None) -> str:
    if site.library and boundary and boundary.action in (Change.WRAP, Change.WRAP_PART):
        return wrapping(site, boundary)  # one call both builds and launches; it cannot be hoisted
    return hoisting(site, boundary)


def _namespace(boundary: Boundary) -> str:
    stem = boundary.file.replace("\\", "/").rpartition("/")[2].removesuffix(".py")
    return stem if stem.isidentifier() and stem.isascii() and not stem.startswith("_") else "kernels"
