"""Finds out with torch's profiler which ops take the time of a compiled call."""

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from ..._torch.custom_ops import shown_to_the_profiler
from ..._torch.gpu import synchronize
from ...model.timings import Profiled
from .runners import Runner

_SECONDS, _MOST_CALLS = 0.1, 50


def profiled(runner: Runner) -> Iterator[Profiled]:
    on_gpu = runner.workload.device.type == "cuda"
    activities = [torch.profiler.ProfilerActivity.CPU, *[torch.profiler.ProfilerActivity.CUDA] * on_gpu]
    with runner.steps() as step, shown_to_the_profiler(), torch.profiler.profile(activities=activities) as profile:
        began = time.perf_counter()
        for _ in range(runner.workload.most_calls or _MOST_CALLS):
            step()
            synchronize()
            if (whole := time.perf_counter() - began) > _SECONDS:
                break
    shares: dict[str, float] = defaultdict(float)
    for event in profile.events():
        if _is_op(event) and not any(map(_is_op, _parents(event))) and event.device_type.name == "CPU":
            shares[event.name] += (event.device_time_total if on_gpu else event.cpu_time_total) / 1e6 / whole
    yield Profiled(runner.name, dict(shares))


def _is_op(event: Any) -> bool:
    return bool(event.name.replace("::", "_", 1).isidentifier() and "::" in event.name)


def _parents(event: Any) -> Iterator[Any]:
    while event := event.cpu_parent:
        yield event
