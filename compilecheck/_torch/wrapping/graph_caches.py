"""Adds to the keys of inductor's and AOTAutograd's caches, which know an op only by its name."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._guards import CompileContext

from .schemas import name_of_op

Digest = Callable[[str, Sequence[str]], str | None]
"""Takes an op's name and the strings among its arguments. It returns a hash of what the graph takes from the op, an
empty string for an op that is not ours, or `None` if there is no safe key."""

_TRACED = "compilecheck_tokens"
_IS_UNSAVED = "compilecheck_is_unsaved"


@functools.cache
def extend_keys(digest: Digest) -> None:
    from torch._inductor.codecache import BypassFxGraphCache, FxGraphHashDetails

    initialize = FxGraphHashDetails.__init__

    @functools.wraps(initialize)
    def extended(details: Any, gm: Any, *args: Any, **kwargs: Any) -> None:
        initialize(details, gm, *args, **kwargs)
        for name, strings in sorted(set(_calls_in(gm))):
            found = digest(name, strings)
            if found is None:
                raise BypassFxGraphCache(f"{name} depends on something that compilecheck cannot hash")
            if found:  # both keys are a pickle of these details
                vars(details).setdefault("compilecheck_ops", []).append(found)

    FxGraphHashDetails.__init__ = extended


def note_token(token: str, *, by_dynamo: bool) -> None:
    """Keep this compile out of AOTAutograd's cache if a token is made only while a backward is traced.

    A process that found the graph there would not trace the backward, and so would never learn the token's value.
    """
    if context := CompileContext.try_get():
        traced = vars(context).setdefault(_TRACED, set())
        if by_dynamo:
            traced.add(token)
        elif token not in traced:
            _allow_unsaved_compiles()
            vars(context)[_IS_UNSAVED] = True


@functools.cache
def _allow_unsaved_compiles() -> None:
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

    save = AOTAutogradCache.save

    @functools.wraps(save)
    def unless_unsaved(*args: Any, **kwargs: Any) -> None:
        if not getattr(CompileContext.try_get(), _IS_UNSAVED, False):
            save(*args, **kwargs)

    AOTAutogradCache.save = staticmethod(unless_unsaved)


def _calls_in(module: Any) -> Iterator[tuple[str, tuple[str, ...]]]:
    for part in module.modules() if module is not None else ():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            values = (node.target, *node.args, *node.kwargs.values())
            # A mutating op becomes an argument of `auto_functionalized`.
            for name in filter(None, map(name_of_op, values)):
                yield name, tuple(value for value in values if isinstance(value, str))
