"""What to change, in the user's own names."""

from pathlib import PurePath

from ...model.report import Boundary, Change
from . import compiler_disable, data_pointer
from .kind import BreakKind
from .site import Site


def goes_with(site: Site, kind: BreakKind, boundary: Boundary) -> bool:
    """Whether the change at the boundary removes this break."""
    if boundary.action is not Change.WRAP_PART:
        return boundary.action is not Change.HOIST_PART
    # A `print` or a branch beside the launch stays behind when the launch moves out.
    beside_launch = site.is_direct and bool(site.frame and site.frame.function == boundary.function)
    return not beside_launch or kind.can_be_hoisted or kind is data_pointer.KIND


def remedy(site: Site, kind: BreakKind, boundary: Boundary | None) -> str:
    if boundary is None or not goes_with(site, kind, boundary):
        return kind.remedy(site)
    if kind is compiler_disable.KIND:
        return f"Remove `torch.compiler.disable` from `{boundary.function}`; the op takes its place."
    name = boundary.function
    if boundary.action is Change.HOIST:
        name = site.spelling_of(boundary) or name.removesuffix(".__init__")
        return f"Call `{name}` once, at import or in `__init__`, and let the compiled code read the stored result."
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
