"""Measures the peak memory of torch's allocator."""

import itertools
from collections.abc import Callable

import torch


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """Return the peak memory of `work`, beyond what was in use before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return int(torch.cuda.max_memory_allocated(device) - before)
    # The CPU's allocator keeps no statistics, but tells the profiler of each block.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    blocks = (event for event in profile.kineto_results.events() if event.name() == "[memory]")
    changes = (block.nbytes() for block in sorted(blocks, key=lambda block: block.start_ns()))
    return int(max(itertools.accumulate(changes, initial=0)))
