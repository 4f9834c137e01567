"""Isolates a compile from torch's caches and global state, which it neither uses nor changes."""

import contextlib
import logging
import os
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from unittest import mock

import torch
from torch._dynamo import guards, pgo


@contextlib.contextmanager
def fresh_dynamo() -> Iterator[None]:
    """Give Dynamo its default behaviour and no record of which shapes have varied, without resetting anything."""
    with (
        torch.compiler.set_stance("default"),
        torch._dynamo.config.patch(suppress_errors=False, error_on_recompile=False),
        mock.patch.object(pgo, "_CODE_STATE", None),
        mock.patch.object(pgo, "_INIT_CODE_STATE", None),
        # Dynamo times new guards for its log. It first flushes the CPU's caches, which is slower than a small trace.
        mock.patch.object(guards, "profile_guard_manager", _no_latency),
    ):
        yield


def _no_latency(*args: object) -> float:
    return 0.0  # a mock would keep the frame's tensors alive


def forget_compiles() -> None:
    """Make Dynamo trace every frame again, even one that it has given up on."""
    torch._dynamo.reset_code_caches()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence torch's logs and warnings about graph breaks that we provoke on purpose and report ourselves."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Run without torch's warnings, and run whatever the target compiles itself as plain Python too."""
    with torch.compiler.set_stance("force_eager"), quiet():
        yield


@contextlib.contextmanager
def rounding_as_uncompiled() -> Iterator[None]:
    """Make inductor round to half precision after each operation, where it would keep float32 until it stores."""
    with torch._inductor.config.patch(emulate_precision_casts=True):
        yield


@contextlib.contextmanager
def on_compiled_branches() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true where Dynamo would, so that an uncompiled run calls the same ops.

    A dispatch mode must be active, since its frames are what tells that the caller is inside an op.
    """

    def is_compiling() -> bool:
        caller = sys._getframe(1)
        if caller.f_globals.get("__name__", "").partition(".")[0] == "torch":
            return False
        return not any(frame.f_globals is vars(torch._ops) for frame, _ in traceback.walk_stack(caller))

    with mock.patch.object(torch.compiler, "is_compiling", is_compiling):
        yield


@contextlib.contextmanager
def fresh_graph_caches(scratch: str | None, *, same_random_numbers: bool = True) -> Iterator[None]:
    """Use empty graph caches, since their keys miss a changed fake, backward or `mutates_args`.

    They stay switched on, because computing a key is itself a step that can fail. Compiled C++ and
    Triton kernels are keyed by their content, so those caches are kept.
    """
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
    from torch._inductor.codecache import FxGraphCache

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="graphs-", dir=scratch))
        for cache in (FxGraphCache, AOTAutogradCache):
            path = os.path.join(folder, cache.__name__)
            stack.enter_context(mock.patch.object(cache, "_get_tmp_dir", mock.Mock(return_value=path)))
        stack.enter_context(torch._inductor.config.patch(fx_graph_remote_cache=False))
        if same_random_numbers:  # as the uncompiled run draws, at some cost in speed
            stack.enter_context(torch._inductor.config.patch(fallback_random=True))
        stack.enter_context(torch._functorch.config.patch(enable_remote_autograd_cache=False))
        yield
