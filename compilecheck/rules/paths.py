"""Says where and on which call a fault showed."""

import dataclasses
from collections.abc import Sequence

from ..model.audit import KernelKind, OpCall
from ..model.code import Frame, Owner, innermost_user_frame
from ..model.events import Occasion
from ..model.report import Finding, Location

OCCASIONS = {
    Occasion.IN_SEQUENCE: "It shows on a later call, in the state that the calls before it have left.",
    Occasion.OTHER_VALUES: (
        "It is right on the example inputs, and wrong on a later call with other values and another seed."
    ),
    Occasion.AT_OFFSETS: "It is right on the example, and wrong as it is compiled for a later call with other sizes.",
    Occasion.WITH_BREAKS: "It was compiled without `fullgraph=True`, so this is what the program computes today.",
    Occasion.TELLING_VALUES: "Zeros or NaN hide it in the example. It shows once those have other values.",
}


def call_path(stack: Sequence[Frame]) -> tuple[Location, ...]:
    """Return the user's frames, and only the first and the last of each run of library frames."""
    shown = [frame for frame in stack if frame.owner in (Owner.USER, Owner.LIBRARY)]
    kept = []
    for index, frame in enumerate(shown):
        neighbours = shown[max(index - 1, 0)], shown[min(index + 1, len(shown) - 1)]
        at_end = index in (0, len(shown) - 1)
        if frame.owner is Owner.USER or at_end or any(other.owner is Owner.USER for other in neighbours):
            kept.append(Location.of(frame))
    return tuple(kept)


def location_in(stack: Sequence[Frame], otherwise: Frame | None = None) -> Location | None:
    frame = innermost_user_frame(stack) or otherwise
    return Location.of(frame) if frame and frame.owner is Owner.USER else None


def placed(finding: Finding, call: OpCall, *parts: Frame | None) -> Finding:
    """Return the finding, located at the first of the op's `parts` that the user can edit, or else at the call."""
    finding = dataclasses.replace(finding, op=call.op.name)
    place = next((part for part in parts if part and part.owner is Owner.USER and not part.file.startswith("<")), None)
    if place:
        return dataclasses.replace(finding, location=Location.of(place), call_path=call_path((*call.stack, place)))
    frames = (call.op.definition, *call.stack[-1:])
    libraries = (frame.package for frame in frames if frame and frame.owner is Owner.LIBRARY)
    library, notes = next(libraries, None), finding.notes
    if library and parts:
        notes += (f"The kernel belongs to {library}, so the change is one to report to its authors.",)
    inner = [part for part in parts if part and call.op.kind is not KernelKind.OP][:1]
    path = call_path((*call.stack, *inner))
    return dataclasses.replace(finding, location=location_in(call.stack), library=library, call_path=path, notes=notes)
