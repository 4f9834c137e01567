"""Finds out whether inductor fails only because of the type that it gives a Triton kernel's Python floats."""

from collections.abc import Callable, Iterator
from types import FunctionType

from ..._torch.triton_launches import Launch, launches_seen, with_fp32_floats_for
from ...model.audit import ScalarTypeMattered
from ...model.events import BackendRaised, BackendRan, Differed, Event, each
from ..target.exercise import exercise
from .probe import BackendProbe


def blame_scalar_types(failed: BackendProbe, scratch: str | None) -> Iterator[Event]:
    """Compile again with the floats that Triton itself would pass. If that is right, find the kernel that needs it."""
    subject, suspects = failed.subject, dict[FunctionType, ScalarTypeMattered]()

    def note(launch: Launch) -> None:
        if launch.floats and launch.function not in suspects:
            kernel = subject.describer.start_of(launch.function.__code__, launch.function.__module__)
            stack = subject.describer.stack_beneath(exercise.__code__)
            suspects[launch.function] = ScalarTypeMattered(kernel, tuple(launch.floats), stack)

    def is_right_with(chosen: Callable[[FunctionType], bool]) -> bool:
        with with_fp32_floats_for(chosen):
            events = failed.events_of(BackendProbe.run, scratch)
        return bool(each(events, BackendRan)) and not each(events, Differed) and not each(events, BackendRaised)

    exercise(subject, subject.calls[0], launches_seen(note))
    kernels = list(suspects)
    if not kernels or not is_right_with(suspects.__contains__):
        return
    while len(kernels) > 1:
        first, rest = kernels[: len(kernels) // 2], kernels[len(kernels) // 2 :]
        kernels = rest if is_right_with(lambda kernel, spared=first: kernel not in spared) else first  # type: ignore[misc]
    yield suspects[kernels[0]]
