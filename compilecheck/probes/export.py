"""Exports and saves the target, or loads what another process has saved and compares it with the target."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import torch

from .._torch import isolation
from ..model.events import Emit, ExportEnded, ExportStage, Unchecked
from ..model.kernels import Label, Part
from ..model.request import ExportTask
from ..values.compare import differences
from ..values.tolerance import Tolerance
from .backends.agreement import with_other_values
from .fix.records import restore_first_values
from .target.calls import Call
from .target.subject import Subject


def export(subject: Subject, task: ExportTask, emit: Emit) -> None:
    restore_first_values(subject, task.folder)
    path = os.path.join(task.folder, "program.pt2")
    stage = ExportStage.LOAD if task.loads else ExportStage.EXPORT
    try:
        with isolation.quiet(), isolation.fresh_dynamo():
            if task.loads:
                torch.export.load(path)
                stage = ExportStage.RUN
                emit(_compared(subject, path, emit))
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
def _compared(subject: Subject, path: str, emit: Emit) -> ExportEnded:
    """Compare on the example, on other values and on a second call. The last two show what export made constant."""
    example, is_all_compared = dataclasses.replace(subject.calls[0], state=subject.state.first), True
    for occasion, call, times in (
        ("the example", example, 1),
        ("other values", dataclasses.replace(with_other_values(example), state=example.state), 1),
        ("a second call", example, 2),
    ):
        # The program runs first, as the target's lazy set-up could hide a failure. Each call may change its buffers.
        seen = _results(subject, torch.export.load(path).module(), call, times)[0]
        with isolation.uncompiled():
            (expected, tolerance), (again, _) = (_results(subject, subject.target, call, times) for _ in range(2))
        irreproducible = {found.what for found in differences(expected, again, tolerance)}
        for what in irreproducible:
            is_all_compared = False
            emit(Unchecked(f"{what} of the exported program", "two uncompiled runs give different values"))
        # Export leaves out a buffer that it has no use for, and names those of a method's owner differently.
        expected, seen = (
            {what: value for what, value in ours.items() if what.part is Part.OUTPUT or what in theirs}
            for ours, theirs in ((expected, seen), (seen, expected))
        )
        for found in differences(expected, seen, tolerance):
            if found.what not in irreproducible:
                return ExportEnded(ExportStage.RUN, difference=f"{found.what} differs on {occasion}: {found.detail}")
    return ExportEnded(ExportStage.RUN, is_all_compared=is_all_compared)


def _results(subject: Subject, function: Any, call: Call, times: int) -> tuple[dict[Label, Any], Tolerance]:
    """Return the outputs of the last call, and the inputs and the buffers after it."""
    buffers: dict[Label, torch.Tensor] = {}

    def repeated(*args: Any, **kwargs: Any) -> Any:
        *_, result = (function(*args, **kwargs) for _ in range(times))
        named = function.named_buffers() if isinstance(function, torch.nn.Module) else ()
        buffers.update({Label(Part.AFTERWARDS, name): buffer.clone() for name, buffer in named})
        return result

    seen, inputs = subject.observe(repeated, call), {name for name, _ in subject.named_inputs(call)}
    written = {what: value for what, value in seen.afterwards.items() if what.path in inputs}
    return seen.outputs | buffers | written, seen.estimated_tolerance()
