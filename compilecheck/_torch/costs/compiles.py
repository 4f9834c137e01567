"""Counts what Dynamo compiled for an ordinary `torch.compile`, which carries on past graph breaks."""

import contextlib
from collections.abc import Iterator

from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.utils import counters

from ..recompiles import RecompileLog
from ..watch import Watch, hook


class Compiles:
    def __init__(self) -> None:
        self.watch, self._log = Watch(), RecompileLog()
        self.has_breaks = False

    @property
    def progress(self) -> tuple[int, int]:
        """Return a value that changes whenever something is compiled."""
        return self.watch.graphs, len(self._log.entries)

    @property
    def gave_up(self) -> bool:
        return any(entry.limit is not None for entry in self._log.entries)

    @contextlib.contextmanager
    def counted(self) -> Iterator[None]:
        before = _breaks()
        with hook(OutputGraph, "call_user_compiler", self.watch.on_graph), self._log.installed():
            yield
        self.has_breaks |= _breaks() > before


def _breaks() -> int:
    """Count the graph breaks so far. A break in a loop is counted only as `unimplemented`."""
    return int(counters["graph_break"].total() + counters["unimplemented"].total())
