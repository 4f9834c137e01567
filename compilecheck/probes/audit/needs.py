"""Finds out whether the target needs an audit, and what that has to do."""

from ..._torch import custom_ops
from ...model.events import Emit, OperationsCounted, Unchecked
from ...model.request import AuditTask, CompileOptions
from ..breaks.search import BreakProbe
from ..target.exercise import summary
from ..target.subject import Subject
from .discovery import discover


def audit_task(subject: Subject, breaks: BreakProbe, options: CompileOptions, emit: Emit) -> AuditTask | None:
    has_breaks, ops_only = breaks.found_any, options.ops_only
    if ops_only and not (has_breaks or custom_ops.foreign_ops()):
        return None
    found = discover(subject)
    emit(OperationsCounted(found.operations))
    if found.error:
        emit(Unchecked("kernels", f"while its calls are watched, the target raises {summary(found.error)}"))
    follows_addresses, has_others = has_breaks and found.takes_addresses, bool(found.functions or found.launchers)
    if ops_only and not has_breaks and (found.launchers or any(known.launching for known in found.functions.values())):
        emit(Unchecked("kernels that are no ops", "`trace` audits those"))
    if not (found.ops or follows_addresses or (not ops_only and (has_others or has_breaks))):
        return None
    # Without a GPU, Dynamo would go on to trace Triton's interpreter itself.
    compares = has_breaks and not (ops_only or breaks.met_triton_interpreter)
    backend = "eager" if options.backends == ("eager",) else "aot_eager"
    return AuditTask(follows_addresses, backend if compares else None, ops_only)
