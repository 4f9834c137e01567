"""Finds out whether the target needs an audit, which takes a process of its own."""

from collections.abc import Iterator

from ..._torch import custom_ops
from ...model.audit import AuditWanted
from ...model.events import Event, OperationsCounted, Unchecked
from ..target.exercise import summary
from ..target.subject import Subject
from .discovery import discover


def find_audit_work(subject: Subject, *, has_breaks: bool, ops_only: bool) -> Iterator[Event]:
    if ops_only and not (has_breaks or custom_ops.foreign_ops()):
        return
    found = discover(subject)
    yield OperationsCounted(found.operations)
    if found.error:
        yield Unchecked("kernels", f"while its calls are watched, the target raises {summary(found.error)}")
    follows_addresses, has_others = has_breaks and found.takes_addresses, bool(found.functions or found.launchers)
    if ops_only and not has_breaks and (found.launchers or any(known.launching for known in found.functions.values())):
        yield Unchecked("kernels that are no ops", "`trace` audits those")
    if found.ops or follows_addresses or (not ops_only and (has_others or has_breaks)):
        yield AuditWanted(follows_addresses, has_breaks)
