"""Finds out whether memory that a kernel leaves unwritten reaches the target's result."""

from typing import Any

from ..._torch import isolation
from ..._torch.dispatch import Arguments, Overload
from ...kernels.memory import ONES, ZEROS, Allocations
from ...model.log import log_error
from ..target.calls import Call
from ..target.observation import Observation, differences
from ..target.subject import Subject


class _Filling(Allocations):
    """Fills what one op allocates with a byte, or with no op what the target allocates. The rest gets zeros."""

    def __init__(self, op: str | None, byte: int) -> None:
        super().__init__(ZEROS if op else byte)
        self._op, self._its_byte = op, byte

    def on_custom_op(self, op: Overload, arguments: Arguments) -> Any:
        return Allocations(self._its_byte if op.name() == self._op else ZEROS).inside(op, arguments)


def reaches_result(subject: Subject, call: Call, op: str | None) -> bool | None:
    """Return whether unwritten memory changes the result, or `None` if the target raises or is not reproducible."""

    def observed(byte: int) -> Observation:
        def target(*args: Any, **kwargs: Any) -> Any:
            with _Filling(op, byte):
                return subject.target(*args, **kwargs)

        with isolation.uncompiled():
            return subject.observe(target, call, around_backward=_Filling(op, byte))

    try:
        expected = observed(ZEROS)
        tolerance = expected.estimated_tolerance()
        if not differences(expected, observed(ONES), tolerance):
            return False
        return None if differences(expected, observed(ZEROS), tolerance) else True
    except Exception as error:  # the target may raise anything
        log_error("The target, with new memory filled,", error)
        return None
