"""Finds out whether the target calls custom ops or takes raw addresses, and so needs an audit."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from ..._torch import custom_ops
from ..._torch.addresses import addresses_taken
from ..._torch.dispatch import Arguments, Interceptor, Overload
from ...model.audit import AuditWanted
from ...model.code import Owner
from ...model.events import Event, Unchecked
from ..target.calls import MOST_CALLS_EXPLORED
from ..target.describe import is_distributed
from ..target.exercise import exercise, summary
from ..target.subject import Subject


class OpCounter(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.ops: Counter[str] = Counter()
        self.is_inside_op = False

    def on_custom_op(self, op: Overload, arguments: Arguments) -> Any:
        self.ops[op.name()] += 1
        self.is_inside_op = True
        try:
            return super().on_custom_op(op, arguments)
        finally:
            self.is_inside_op = False


def find_audit_work(subject: Subject, *, has_breaks: bool) -> Iterator[Event]:
    if not (has_breaks or custom_ops.foreign_ops()):
        return
    counter, takes_addresses = OpCounter(), False

    def on_address(_: torch.Tensor, caller: FrameType) -> None:
        nonlocal takes_addresses
        takes_addresses |= not counter.is_inside_op and subject.describer.owner(caller.f_code.co_filename) is Owner.USER

    @contextlib.contextmanager
    def watching() -> Iterator[None]:
        with counter, addresses_taken(on_address) if has_breaks else contextlib.nullcontext():
            yield

    for call in subject.calls[:MOST_CALLS_EXPLORED]:
        if error := exercise(subject, call, watching()):
            yield Unchecked("custom ops", f"while its calls are watched, the target raises {summary(error)}")
            break
    if is_distributed() and torch.distributed.get_world_size() > 1:
        for name in counter.ops:
            yield Unchecked(f"`{name}`", "it may communicate with other ranks, which would wait for each extra call")
    elif counter.ops or takes_addresses:
        yield AuditWanted(takes_addresses)
