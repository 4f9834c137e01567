"""From a stack to the places that a report shows."""

from collections.abc import Sequence

from ..model.code import Frame, Owner, innermost_user_frame
from ..model.report import Location


def call_path(stack: Sequence[Frame]) -> tuple[Location, ...]:
    """The user's frames, and of each run of library frames only the first and the last."""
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
