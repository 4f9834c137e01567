"""Records which CUDA graphs torch declines to capture, and which it replays."""

import contextlib
import re
from collections.abc import Iterator
from unittest import mock

import torch
from torch._inductor import cudagraph_utils

from ...model.timings import GraphSkipped


@contextlib.contextmanager
def skips_noted(skips: list[GraphSkipped]) -> Iterator[None]:
    """Collect why torch skips CUDA graphs. Only this logger gets the reasons, whether or not it is enabled."""
    loggers = (getattr(cudagraph_utils, name, None) for name in ("cudagraphs_log", "perf_hint_log"))
    with mock.patch.object(
        next(filter(None, loggers)), "warning", lambda text, *args: skips.append(_skip(text % args if args else text))
    ):
        yield


def _skip(warning: str) -> GraphSkipped:
    """Read torch's warning, which may end in a stack trace. torch keeps no other record of a skip."""
    reason = re.sub(r"^skipping cudagraphs (due to )?|\.?\s*Found from.*", "", warning, flags=re.DOTALL).strip()
    lines = tuple(map(int, re.findall(r", line (\d+)", warning)))
    ops = tuple(map("::".join, re.findall(r"(?:torch\.ops\.)?(\w+)\.(\w+)", reason)))
    return GraphSkipped(reason, "mutated input" in reason, lines, ops)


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
