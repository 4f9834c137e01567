"""Finds and times the copies that inductor makes for an op and the uncompiled target does not."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch

from ..._torch.costs.schedules import PlannedCall, PlannedCopy
from ...model.code import Owner
from ...model.timings import Copied
from ..target.describe import Describer
from .usage import Site
from .workload import seconds_each

_LARGEST_TIMED = 2**28


def extra_copies(
    planned: Sequence[PlannedCall], sites: Mapping[str, Sequence[Site]], describer: Describer
) -> Iterator[Copied]:
    groups: dict[tuple[str, tuple[str, int] | None], list[PlannedCall]] = defaultdict(list)
    for call in planned:
        lines = [
            (describer.roots.shorten(file), line) for file, line in call.places if describer.owner(file) is Owner.USER
        ]
        line = lines[-1] if lines else None
        groups[call.op, line if line in map(_line_of, sites.get(call.op, ())) else None].append(call)
    for (op, line), calls in groups.items():
        # Calls whose line the graph has forgotten go with the sites that no other call has claimed.
        here = [
            site for site in sites.get(op, ()) if line == (_line_of(site) if (op, _line_of(site)) in groups else None)
        ]
        copies = [copy for call in calls for copy in call.copies]
        for argument in dict.fromkeys(copy.argument for copy in copies) if here else ():
            yield from _beyond_own([copy for copy in copies if copy.argument == argument], len(calls), here)


def _line_of(site: Site) -> tuple[str, int] | None:
    return next(((frame.file, frame.line) for frame in reversed(site.call.stack) if frame.owner is Owner.USER), None)


def _beyond_own(copies: Sequence[PlannedCopy], planned_calls: int, sites: Sequence[Site]) -> Iterator[Copied]:
    """Yield the copies beyond the target's own. A graph may run several times per call, so its counts are scaled."""
    # What is copied back is an input of the graph, and so the least likely to be a copy of the target's own.
    copies = sorted(copies, key=lambda copy: not copy.is_copied_back)
    first, runs = copies[0], sum(site.calls for site in sites) / planned_calls
    inward = max(math.ceil(len(copies) * runs) - sum(site.own_copies[first.argument] for site in sites), 0)
    back = math.ceil(sum(copy.is_copied_back for copy in copies) * runs)
    if count := inward + back:
        extra = copies[: math.ceil(max(inward, back) / runs)]
        size = sum(copy.bytes for copy in extra) // len(extra)
        call = min(sites, key=lambda site: site.own_copies[first.argument]).call
        is_written, seconds = first.argument in call.op.mutates, count * _seconds_to_copy(size, first.device)
        yield Copied(call, first.argument, is_written, first.strides, bool(back), count, count * size, seconds)


@functools.cache
def _seconds_to_copy(size: int, device: torch.device) -> float:
    """Time a dense copy, which is the fastest kind."""
    source = torch.zeros(max(min(size, _LARGEST_TIMED), 1), dtype=torch.uint8, device=device)
    return min(seconds_each(source.clone, 5) for _ in range(5)) * max(size / _LARGEST_TIMED, 1)
