"""Words the remedy for a graph break, using the names in the user's code."""

from pathlib import PurePath

from ...model.breaks import Function
from ...model.code import Owner
from ...model.report import Boundary, Change
from . import compiler_disable, data_dependent, data_pointer, other_break, registration, side_effect
from .kind import BreakKind
from .site import Site


def goes_with(site: Site, kind: BreakKind, boundary: Boundary) -> bool:
    """Return whether the change at the boundary removes this graph break."""
    if boundary.action is not Change.WRAP_PART:
        return boundary.action is not Change.HOIST_PART
    # A `print` or a branch beside the launch stays behind when the launch moves out.
    beside_launch = site.is_direct and bool(site.frame and site.frame.function == boundary.function)
    return not beside_launch or kind.can_be_hoisted or kind is data_pointer.KIND


def remedy(site: Site, kind: BreakKind, boundary: Boundary | None, function: Function | None) -> str:
    """Return the remedy for a graph break. `function` holds what is known of the function at the boundary."""
    if boundary is None or function is None or not goes_with(site, kind, boundary):
        if site.is_in_backward and site.library and not site.frame:
            return (
                f"This is the backward of an `autograd.Function` in {site.library}. Make custom ops of its forward and "
                "backward launches, and join them with `register_autograd`. For inference, check with --no-grad."
            )
        return _around(site) if needs_library_edit(site, kind) else kind.remedy(site)
    if kind is compiler_disable.KIND:
        return f"Remove `torch.compiler.disable` from `{boundary.function}`; the op takes its place."
    if boundary.action is Change.HOIST and kind is registration.KIND and not function.returns_nothing:
        return f"Register the op at import, or put `@compilecheck.hoist` on `{boundary.function}`."
    if boundary.action is Change.HOIST:
        return _hoisting(site, boundary, function)
    backward = " Its inputs need gradients, so it needs `register_autograd` too." if function.needs_gradients else ""
    return _wrapping(boundary) + backward


def needs_library_edit(site: Site, kind: BreakKind) -> bool:
    """Return whether the usual remedy would be an edit to an installed package."""
    needs_an_edit = kind in (compiler_disable.KIND, data_dependent.KIND, other_break.KIND, side_effect.KIND)
    is_beneath = bool(site.library and not site.is_direct and site.library not in kind.calls)
    return needs_an_edit and is_beneath and not (site.disabled and site.disabled.owner is Owner.USER)


def _around(site: Site) -> str:
    return (
        f"That code belongs to {site.library}. See whether an option or another entry point avoids it. Otherwise "
        "compile the parts before, after or inside this call by themselves."
    )


def _hoisting(site: Site, boundary: Boundary, function: Function) -> str:
    name = site.spelling_of(boundary) or boundary.function.removesuffix(".__init__")
    if boundary.function.endswith("__enter__") or (function.returns_nothing and "__init__" not in boundary.function):
        return (
            f"`{name}` runs for its effect. Move it to before or around the compiled call or, "
            "if a kernel needs it at this very point, into that kernel's op."
        )
    when = "once, at import or in `__init__`,"
    if function.takes_arguments:
        when = "beforehand, for each argument that can occur,"
    return f"Call `{name}` {when} and let the compiled code read the stored result."


def _wrapping(boundary: Boundary) -> str:
    name = boundary.function
    if boundary.action is Change.WRAP:
        decorator = f'@torch.library.custom_op("{_namespace(boundary)}::{name}", mutates_args=...)'
        return (
            f"Make `{name}` a custom op: annotate its parameters, add `{decorator}` naming the tensors it writes, "
            f"and describe its outputs with `@{name}.register_fake`."
        )
    return (
        f"Move the launch in `{name}`, with the set-up it needs, into a function that takes tensors. Make that a "
        "custom op with `torch.library.custom_op` and `register_fake`, and leave the torch operations outside."
    )


def _namespace(boundary: Boundary) -> str:
    stem = PurePath(boundary.file).stem
    return stem if stem.isidentifier() and stem.isascii() and not stem.startswith("_") else "kernels"
