"""Recognises a graph break inside a library's own kernel, which that library's user removes with `adapt`.

A kernel compiler such as Triton or numba is no such library: it launches the user's kernel, and returns no tensor.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from ...model.breaks import Function
from ...model.code import Frame, Owner
from .site import Site


@dataclass(frozen=True)
class LibraryCall:
    package: str
    kernel: str
    """This is the `autograd.Function`, or else the innermost function that takes and returns tensors."""


def library_call(site: Site, facts: Callable[[Frame], Function]) -> LibraryCall | None:
    frames = [frame for frame in site.below if frame.owner is Owner.LIBRARY]
    disabled = [site.disabled] if site.disabled and site.disabled.owner is Owner.LIBRARY else []
    if site.is_in_backward and not site.frame and frames:
        backward = next((frame for frame in frames if frame.function.endswith(".backward")), frames[0])
        return LibraryCall(backward.package, backward.function.removesuffix(".backward"))
    entries = {frame.package: frame for frame in reversed([*frames, *disabled])}
    takers = [package for package, entry in entries.items() if facts(entry).returns_tensors or entry in disabled]
    if not takers:
        return None
    own = [frame for frame in frames if frame.package == takers[0]]
    return LibraryCall(takers[0], _function_in(site, takers[0]) or _innermost_name([*own, *disabled], facts))


def _function_in(site: Site, package: str) -> str | None:
    """Return the name of the first `autograd.Function` of the package on the way to the graph break."""
    stack = site.found.stack
    after_apply = itertools.dropwhile(lambda frame: not (frame.callee or "").endswith(".apply"), stack)
    passes = (frame for frame in list(after_apply)[1:] if frame.function.endswith((".forward", ".backward")))
    return next((frame.function.rpartition(".")[0] for frame in passes if frame.package == package), None)


def _innermost_name(frames: list[Frame], facts: Callable[[Frame], Function]) -> str:
    named = [frame for frame in frames if "wrap" not in frame.function and "<" not in frame.function] or frames
    working = [frame for frame in named if facts(frame).tensors and facts(frame).returns_tensors]
    return (working or named)[-1].function.removesuffix(".forward")


def remedy(package: str) -> str:
    return (
        f'Call `compilecheck.adapt("{package}")` before you compile. It makes one op of each call that Dynamo cannot '
        f"trace, with {package}'s own gradient. `--adapt {package}` tries that without an edit."
    )
