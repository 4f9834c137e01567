"""Whether memory that an op leaves unwritten shows in what the target returns."""

from typing import Any

from ..._torch import isolation
from ..._torch.dispatch import Arguments, Overload
from ..calls import Call
from ..observation import Observation, differences
from ..subject import Subject
from .memory import ONES, ZEROS, Allocations


class _Filling(Allocations):
    """One byte in what one op allocates, or with no op in what the target does. Zeros elsewhere."""

    def __init__(self, op: str | None, byte: int) -> None:
        super().__init__(ZEROS if op else byte)
        self._op, self._its_byte = op, byte

    def on_custom_op(self, op: Overload, arguments: Arguments) -> Any:
        return Allocations(self._its_byte if op.name() == self._op else ZEROS).inside(op, arguments)


def reaches_result(subject: Subject, call: Call, op: str | None) -> bool | None:
    """`None` if the target raises, or disagrees with itself anyway."""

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
    except Exception:
        return None
