"""Reports a target that `torch.export` cannot carry into another process."""

from collections.abc import Sequence

from ...model.events import Event, ExportEnded, ExportStage, TargetLoaded, last
from ...model.phrases import gist
from ...model.report import BackendResult, Finding, Severity, Status
from ..correctness import wrong_result
from ..paths import call_path, location_in
from . import backend_failure

EXPORT = "export"
_REMEDIES = {
    ExportStage.EXPORT: (
        "Put each launch in a custom op that has a fake. Take and return only tensors, numbers and their containers."
    ),
    ExportStage.SAVE: "Pass the ops only tensors, numbers and strings, and use containers that torch can save.",
    ExportStage.LOAD: "Register each op when its module is imported, and not on first use.",
    ExportStage.RUN: "Pass each op all that it needs as arguments. What tracing has set up is gone by then.",
}


def findings(events: Sequence[Event]) -> list[Finding]:
    ended, loaded = last(events, ExportEnded), last(events, TargetLoaded)
    definition = loaded.definition if loaded else None
    if ended and ended.difference:
        remedy = "Look for a value that is fixed while tracing, or a launch outside any op, which export leaves out."
        message = f"the exported program is wrong: {ended.difference}"
        return [
            Finding(wrong_result.RULE.id, Severity.ERROR, message, remedy, location_in((), definition), backend=EXPORT)
        ]
    if not (ended and (failure := ended.failure)):
        return []
    cause = f"raises {failure.kind}: {gist(failure.message)}" if failure.kind else f"fails: {failure.message}"
    finding = Finding(
        backend_failure.RULE.id,
        Severity.ERROR,
        f"{ended.stage.value} {cause}",
        _REMEDIES[ended.stage],
        location_in(failure.stack, definition),
        call_path=call_path(failure.stack),
        backend=EXPORT,
        torch_error=failure.traceback or None,
    )
    return [finding]


def as_backend(events: Sequence[Event]) -> dict[str, BackendResult]:
    if not (ended := last(events, ExportEnded)):
        return {}
    if ended.failure or ended.difference:
        reason = f"{ended.stage.value} fails" if ended.failure else "it runs, but the result is wrong"
        return {EXPORT: BackendResult(Status.FAIL, reason)}
    verdict = "it matches uncompiled" if ended.is_all_compared else "it runs, but not all of its results were compared"
    reason = f"saved and loaded in a new process, {verdict}"
    return {EXPORT: BackendResult(Status.PASS, reason, compared=ended.is_all_compared)}
