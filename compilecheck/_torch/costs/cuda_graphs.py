"""Records which CUDA graphs torch declines to capture, and which it replays."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch
from torch._inductor import cudagraph_utils


@contextlib.contextmanager
def skips_noted(reasons: list[str]) -> Iterator[None]:
    """Collect why torch skips CUDA graphs. Only this logger gets the reasons, whether or not it is enabled."""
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
    """Return the size of the CUDA graphs' memory pools. They stay reserved, so a replay allocates nothing."""
    segments = torch.cuda.memory_snapshot()
    return sum(segment["total_size"] for segment in segments if any(segment["segment_pool_id"]))
