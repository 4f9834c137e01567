"""Reads and edits Dynamo's state for a function: its graphs, whether it is skipped, and which sizes vary."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch._dynamo import convert_frame, eval_frame, pgo, trace_rules

from .wrapping.guards import add_guard

LastGuard = Callable[..., bool]
"""This guard is given the frame's variables, or nothing. The graph runs only if it returns true."""
_FRAMES = torch._C._dynamo.eval_frame


@dataclass(frozen=True)
class CachedGraph:
    number: int
    """Dynamo numbers the compiles of each frame, and names this in the reasons for a recompile."""
    resumes: bool
    """The frame goes on after a graph break."""
    _guards: Any

    @classmethod
    def of(cls, entry: Any) -> "CachedGraph":
        resumes = any(name.startswith("__resume_at") for name in entry.code.co_names)
        return cls(entry.compile_id.frame_compile_id, resumes, entry.guard_manager)

    def add_last_guard(self, guard: LastGuard) -> None:
        """Add a guard that is reached only when all the others hold, and so when this graph is about to run."""
        # The second root is the one that is checked under `skip_guard_eval_unsafe`.
        for root in (self._guards.root, self._guards.diff_guard_root):
            if root is not None:
                add_guard(root.add_epilogue_lambda_guard, guard, "compilecheck notes which graphs run")


def frames_seen_so_far() -> Iterator[tuple[CodeType, list[CachedGraph]]]:
    for reference in list(convert_frame.input_codes.seen):
        code = reference()
        if code is not None and not trace_rules.check(code):
            yield code, [CachedGraph.of(entry) for entry in _FRAMES._debug_get_cache_entry_list(code)]


def may_compile() -> bool:
    """Return whether a frame with no fitting graph would be compiled now, with no error for the compile itself."""
    stance = eval_frame._stance.stance
    return (stance == "default" or stance.endswith("then_compile")) and not torch._dynamo.config.error_on_recompile


def is_compiling_a_frame() -> bool:
    """Return whether Dynamo is compiling a frame. It then checks other graphs' guards only to say why they fail."""
    return torch._guards.CompileContext.current_compile_id() is not None


def allow_compiling(code: CodeType) -> None:
    """Take back Dynamo's decision to run this code uncompiled. Its graphs stay."""
    default = _FRAMES._FrameAction.DEFAULT
    _FRAMES.set_code_exec_strategy(code, _FRAMES._FrameExecStrategy(default, default))


def stop_compiling(code: CodeType, *, recursively: bool) -> None:
    actions = _FRAMES._FrameAction
    strategy = _FRAMES._FrameExecStrategy(actions.RUN_ONLY, actions.RUN_ONLY if recursively else actions.DEFAULT)
    _FRAMES.set_code_exec_strategy(code, strategy)


class AutomaticDynamic:
    """Saves part of Dynamo's record of the sizes and numbers that have varied, to use in place of the whole."""

    def __init__(self) -> None:
        self._saved: dict[Any, Any] = {}

    def save(self, codes: Collection[CodeType]) -> None:
        names = set(map(_name, codes))
        for key, state in list((pgo._CODE_STATE or {}).items()):
            if (key.filename, key.firstlineno, key.name) in names:
                self._saved[key] = copy.deepcopy(state)

    def forget(self) -> None:
        self._saved.clear()

    def use_saved(self, learned: dict[Any, Any]) -> Callable[[], None]:
        """Return a function that brings back the whole record, and notes in `learned` what has varied meanwhile."""
        whole = pgo._CODE_STATE
        pgo._CODE_STATE = part = defaultdict(pgo.CodeState, copy.deepcopy(learned | self._saved))

        def restore() -> None:
            if pgo._CODE_STATE is part:  # or else Dynamo has been reset
                learned.update(part)
                part.update(whole or {})

        return restore


def _name(code: CodeType) -> tuple[str, int, str]:
    return code.co_filename, code.co_firstlineno, code.co_name
