"""Runs the target uncompiled, under a backend, or under CUDA graphs."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch

from ..._torch import isolation
from ..._torch.costs import cuda_graphs
from ..._torch.costs.compiles import Compiles
from ..._torch.costs.schedules import Schedules
from ..._torch.recompiles import recompile_limit
from ...model.events import BackendRan, Emit, Occasion, Unchecked
from ...model.request import CompileOptions
from ...model.timings import CUDA_GRAPHS, UNCOMPILED, GraphSkipped, WarmedUp
from ..backends.agreement import Agreement, with_other_values
from ..backends.sequence import run_uncompiled
from ..target.exercise import summary
from ..target.observation import Observation
from ..target.subject import came_from_target
from .workload import Function, Step, Workload

_SETTLED_CALLS = 3
"""CUDA graphs warm up on one call, record on the next, and replay from the third."""
_MODES = {False: ("default", "reduce-overhead"), True: ("max-autotune-no-cudagraphs", "max-autotune")}
"""The key says whether to autotune. Each pair has the mode without CUDA graphs and the mode with them."""


class Runner:
    def __init__(self, name: str, function: Function, workload: Workload) -> None:
        self.name, self.function, self.workload = name, function, workload

    @contextlib.contextmanager
    def steps(self) -> Iterator[Step]:
        with self._stance(), self.workload.steps(self.function) as step:
            yield step

    def seconds(self, calls: int = 1) -> float:
        with self._stance():
            return self.workload.seconds(self.function, calls)

    def calls_in(self, seconds: float) -> int:
        calls = math.ceil(seconds / min(self.seconds(), self.seconds()))
        return min(calls, self.workload.most_calls or calls)

    def _stance(self) -> contextlib.AbstractContextManager[None]:
        return isolation.uncompiled() if self.name == UNCOMPILED else contextlib.nullcontext()


class CompiledRunner(Runner):
    """Runs the target compiled as a user would compile it, so that it runs on past its graph breaks."""

    def __init__(self, name: str, workload: Workload, options: CompileOptions) -> None:
        backend, uses_graphs = ("inductor", True) if name == CUDA_GRAPHS else (name, False)
        mode = _MODES["autotune" in (options.mode or "")][uses_graphs] if backend == "inductor" else None
        compiled = torch.compile(workload.subject.target, backend=backend, mode=mode, dynamic=options.dynamic)
        super().__init__(name, functools.partial(_as_new_step, compiled) if uses_graphs else compiled, workload)
        self.compiles, self.schedules = Compiles(), Schedules()
        self.skips: list[GraphSkipped] = []

    def prepare(self, reference: Observation, emit: Emit) -> bool:
        """Compile, and return whether the results are right. Raise whatever the compiled target raises."""
        with (
            isolation.fresh_dynamo(),
            self.compiles.counted(),
            self.schedules.read(),
            cuda_graphs.skips_noted(self.skips),
        ):
            compile_seconds = self._warm_up()
            agreement = self._compare(reference, emit)
        graphs, backward = self.compiles.watch.graphs, self.workload.has_backward
        emit(WarmedUp(self.name, compile_seconds, self.compiles.has_breaks, self.compiles.gave_up))
        emit(BackendRan(self.name, round(compile_seconds, 2), graphs, backward, agreement.is_whole))
        return agreement.differing is None

    def _warm_up(self) -> float:
        """Call the target until nothing more is compiled. Return the time that took beyond the calls themselves."""
        times, settled = list[float](), 0
        while settled < _SETTLED_CALLS and len(times) < 2 * recompile_limit() + _SETTLED_CALLS:
            before = self.compiles.progress
            with torch.autograd.set_multithreading_enabled(False):  # the backward compiles on its first run
                times.append(self.seconds())
            settled = settled + 1 if self.compiles.progress == before else 0
        return sum(times) - len(times) * min(times)

    def _compare(self, reference: Observation, emit: Emit) -> Agreement:
        subject, call, dtypes = self.workload.subject, self.workload.call, self.compiles.watch.dtypes
        agreement = Agreement(self.name, subject, emit)
        agreement.compare(call, reference, subject.observe(self.function, call), dtypes)
        if self.name == CUDA_GRAPHS and agreement.is_open:
            # A kernel that a replay leaves out has left the right result behind, until the values change.
            other = with_other_values(call)
            try:
                seen, reference = subject.observe(self.function, other), run_uncompiled(subject, other)
            except Exception as error:
                if not came_from_target(error):
                    raise
                emit(Unchecked("results on other values", f"on those the target raises {summary(error)}"))
            else:
                agreement.compare(other, reference, seen, dtypes, Occasion.OTHER_VALUES)
        return agreement


def _as_new_step(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    torch.compiler.cudagraph_mark_step_begin()
    return function(*args, **kwargs)
