"""Controls and inspects the frame at which `torch.compile` starts."""

import contextlib
import inspect
import os
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import convert_frame
from torch._dynamo.backends.registry import lookup_backend
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.symbolic_convert import InstructionTranslatorBase

from .dry_run import NotTraced, StopTracing
from .isolation import fresh_dynamo, quiet
from .operands import is_disabled
from .own_code import with_own_code
from .recompiles import Recompile, RecompileLog
from .watch import hook

Target = Callable[..., Any]


def uncompiled(target: Target) -> tuple[Target, bool]:
    """Return what is inside any `torch.compile` wrappers, and whether there were some."""
    inner = _inside_compile(target)
    return (target, False) if inner is None else (uncompiled(inner)[0], True)


def _inside_compile(target: Target) -> Target | None:
    if is_disabled(target):
        return None
    if isinstance(target, OptimizedModule):
        module: Target = target._orig_mod
        return module
    if isinstance(target, types.MethodType):
        function = _inside_compile(target.__func__)
        return function and types.MethodType(function, target.__self__)
    # `functools.wraps` copies the attribute onto other decorators' wrappers, so test the code as well.
    if isinstance(target, types.FunctionType) and target.__globals__ is vars(torch._dynamo.eval_frame):
        return vars(target).get("_torchdynamo_orig_callable")
    return None


def compile_apart(target: Target, **options: Any) -> Target:
    """Return `torch.compile(target, fullgraph=True)`, entered through a frame of our own.

    Graphs and the recompile count then live on a throwaway code object. Each backend gets the
    whole limit, and the target's own cache is neither used nor changed.
    """

    def entry(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            raise NotTraced
        return target(*args, **kwargs)

    compiled: Target = torch.compile(with_own_code(entry), fullgraph=True, **options)
    return compiled


def running_under(backend: str, context: contextlib.AbstractContextManager[object]) -> Callable[..., Target]:
    """Return the backend, with its graphs run inside the context. Dynamo would not trace under a dispatch mode."""

    def compile_graph(graph: Any, inputs: Any) -> Target:
        compiled = lookup_backend(backend)(graph, inputs)

        def run(*args: Any) -> Any:
            with context:
                return compiled(*args)

        return run

    return compile_graph


def is_our_entry(code: types.CodeType) -> bool:
    return code.co_filename == __file__


@dataclass(frozen=True)
class EntryOutcome:
    """Describes what happens when `torch.compile` is given the target itself."""

    skipped: tuple[types.CodeType, ...]
    """These frames ran before Dynamo began to trace any."""
    traced: bool
    limit_hit: Recompile | None


def try_admission(target: Target, args: Sequence[object], kwargs: Mapping[str, object]) -> EntryOutcome:
    """Call the compiled target, and leave as soon as Dynamo starts on its first instruction."""
    here = sys._getframe()
    running: list[types.CodeType] = []
    traced = False

    def on_step(*_: Any) -> None:
        nonlocal traced
        traced = True
        frame = inspect.currentframe()
        while frame is not None and frame is not here:
            running.insert(0, frame.f_code)
            frame = frame.f_back
        raise StopTracing

    def backend(graph: Any, _: Any) -> Any:  # new each time, so that no cached graph matches
        return graph

    with (
        quiet(),
        fresh_dynamo(),
        RecompileLog().installed() as log,
        hook(InstructionTranslatorBase, "step", on_step),
        # Any other error is a refusal, and may be the target's own. The log, or the lack of any step, says which.
        contextlib.suppress(StopTracing, Exception),
    ):
        torch.compile(target, backend=backend, fullgraph=True)(*args, **kwargs)
    inside_dynamo = next((at for at, code in enumerate(running) if code.co_filename == convert_frame.__file__), 0)
    limit_hit = next((entry for entry in log.entries if entry.limit is not None), None)
    return EntryOutcome(tuple(running[:inside_dynamo]), traced, limit_hit)


def graphs_cached_on(code: types.CodeType) -> int:
    return len(torch._dynamo.eval_frame._debug_get_cache_entry_list(code))


def switch_that_disables_dynamo() -> str | None:
    for variable in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
        if os.environ.get(variable) == "1":
            return f"{variable}=1"
    return "torch._dynamo.config.disable" if torch._dynamo.config.disable else None
