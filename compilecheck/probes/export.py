"""Exports and saves the target, or loads what another process has saved and compares it with the target."""

import os
from collections.abc import Callable
from typing import Any

import torch

from .._torch import isolation
from ..model.events import Emit, ExportEnded, ExportStage, Unchecked
from ..model.kernels import Label
from ..model.request import ExportTask
from ..values.compare import differences
from .backends.agreement import with_other_values
from .backends.sequence import run_uncompiled
from .fix.records import restore_first_values
from .target.observation import Observation
from .target.subject import Subject


def export(subject: Subject, task: ExportTask, emit: Emit) -> None:
    restore_first_values(subject, task.folder)
    path = os.path.join(task.folder, "program.pt2")
    stage = ExportStage.LOAD if task.loads else ExportStage.EXPORT
    try:
        with isolation.quiet(), isolation.fresh_dynamo():
            if task.loads:
                program = torch.export.load(path)
                stage = ExportStage.RUN
                emit(ExportEnded(stage, difference=_difference(subject, program, path, emit)))
                return
            with subject.fresh(subject.calls[0]) as call:
                program = torch.export.export(_as_module(subject.target), tuple(call.args), dict(call.kwargs))
                stage = ExportStage.SAVE
                torch.export.save(program, path)
            emit(ExportEnded(stage))
    except Exception as error:  # the target or torch may raise anything
        emit(ExportEnded(stage, subject.describer.failure(error)))


def _as_module(target: Callable[..., Any]) -> torch.nn.Module:
    class Exported(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.owner = getattr(target, "__self__", None)  # so that a method's parameters are exported as such

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            return target(*args, **kwargs)

    return target if isinstance(target, torch.nn.Module) else Exported()


@torch.no_grad()  # type: ignore[untyped-decorator]
def _difference(subject: Subject, program: Any, path: str, emit: Emit) -> str | None:
    """Compare on the example, and then on other values, which show a result that was fixed while tracing."""
    example = subject.calls[0]
    inputs = {name for name, _ in subject.named_inputs(example)}

    def results(seen: Observation) -> dict[Label, Any]:
        return seen.outputs | {what: value for what, value in seen.afterwards.items() if what.path in inputs}

    for call in (example, with_other_values(example)):
        seen = subject.observe(program.module(), call)  # first, since the target may set up what the program lacks
        expected, again = run_uncompiled(subject, call), run_uncompiled(subject, call)
        tolerance = expected.estimated_tolerance()
        unsteady = {found.what for found in differences(results(expected), results(again), tolerance)}
        for what in unsteady:
            emit(Unchecked(f"{what} of the exported program", "two uncompiled runs give different values"))
        for found in differences(results(expected), results(seen), tolerance):
            if found.what not in unsteady:
                return f"{found.what} differs on {'the example' if call is example else 'other values'}: {found.detail}"
        program = torch.export.load(path)  # a call may have changed its buffers
    return None
