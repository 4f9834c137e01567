"""Which CUDA graphs torch declines to capture, and which it replays."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch
from torch._inductor import cudagraph_utils


@contextlib.contextmanager
def skips_noted(reasons: list[str]) -> Iterator[None]:
    """torch's counter of skips has no reasons; they go only to this logger, whether or not it is enabled."""
    loggers = (getattr(cudagraph_utils, name, None) for name in ("cudagraphs_log", "perf_hint_log"))
    with mock.patch.object(
        next(filter(None, loggers)), "warning", lambda text, *args: reasons.append(text % args if args else text)
    ):
        yield


@contextlib.contextmanager
def replays_noted() -> Iterator[list[object]]:
    replayed: list[object] = []
    replay = torch.cuda.CUDAGraph.replay

    def noted(graph: object) -> None:
        replayed.append(graph)
        replay(graph)

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", noted):
        yield replayed


def bytes_held_by_graphs() -> int:
    """A replay allocates nothing: its tensors live in a pool that stays reserved."""
    segments = torch.cuda.memory_snapshot()
    return sum(segment["total_size"] for segment in segments if any(segment["segment_pool_id"]))
