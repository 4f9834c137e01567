"""The frames that Dynamo has given up on. It never looks at one again, so only the first test would show why."""

import enum
import weakref
from dataclasses import dataclass, field
from types import CodeType

from .._torch import graph_cache
from .._torch.onlooker import CompiledCall
from .recording import Trace


class _State(enum.Enum):
    AS_DYNAMO_LEFT_IT = enum.auto()
    REOPENED = enum.auto()
    CLOSED_AGAIN = enum.auto()


@dataclass
class _Frame:
    code: CodeType
    period: object
    """This is the last period that was charged with it."""
    trace: Trace | None
    recursively: bool
    callbacks: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)
    """Each `torch.compile` has one, so they tell under which compiled functions the frame has run."""
    state: _State = _State.AS_DYNAMO_LEFT_IT


class UncompiledFrames:
    def __init__(self) -> None:
        self._frames: dict[int, _Frame] = {}
        self._prepared_for: tuple[object, bool] | None = None

    def add(
        self,
        code: CodeType,
        period: object,
        trace: Trace | None = None,
        callback: object = None,
        *,
        recursively: bool = False,
    ) -> None:
        frame = _Frame(code, period, trace, recursively)
        if earlier := self._frames.get(id(code)):
            frame.callbacks = earlier.callbacks
        if callback is not None:
            frame.callbacks.add(callback)
        self._frames[id(code)] = frame

    def remove(self, code: CodeType) -> None:
        self._frames.pop(id(code), None)

    def was_reopened(self, code: CodeType) -> bool:
        frame = self._frames.get(id(code))
        return frame is not None and frame.state is _State.REOPENED

    def prepare_for(self, call: CompiledCall, period: object, *, is_checked: bool) -> list[Trace]:
        """Let Dynamo trace other periods' frames again. Where a compile would be an error, return their traces."""
        may_compile = graph_cache.may_compile()
        if self._prepared_for != (period, may_compile):
            self._prepared_for = (period, may_compile)
            for frame in list(self._frames.values()):
                is_due = frame.state is _State.CLOSED_AGAIN or (is_checked and frame.period is not period)
                if may_compile and is_due:
                    graph_cache.allow_compiling(frame.code)
                    frame.state = _State.REOPENED
                elif not may_compile and frame.state is _State.REOPENED:
                    graph_cache.stop_compiling(frame.code, recursively=frame.recursively)
                    frame.state = _State.CLOSED_AGAIN
        if may_compile:
            return []
        traces, called = [], call.code()
        for frame in list(self._frames.values()):
            if (
                frame.trace
                and frame.period is not period
                and (call.callback in frame.callbacks or frame.code is called)
            ):
                frame.period = period
                traces.append(frame.trace)
        return traces
