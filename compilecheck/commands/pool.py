"""Spreads checks over several workers, each driven by a thread of its own."""

import contextlib
import dataclasses
import queue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from ..model.request import Limits
from ..runner import processes
from ..runner.supervisor import Supervisor
from ..settings.policy import Policy
from .trace import Tracer

T = TypeVar("T")


class Pool:
    def __init__(self, python: str, backends: tuple[str, ...], limits: Limits, policy: Policy, workers: int) -> None:
        limits = dataclasses.replace(limits, memory=limits.memory or processes.default_memory_limit() // workers)
        supervisors = [Supervisor(python, backends, limits) for _ in range(workers)]
        self._tracers = [Tracer(each, python, limits, policy, lambda job, entered: None) for each in supervisors]
        self._idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._threads, self._stack = ThreadPoolExecutor(workers), contextlib.ExitStack()

    def __enter__(self) -> "Pool":
        for number, tracer in enumerate(self._tracers):
            self._stack.enter_context(tracer.supervisor)
            self._idle.put(number)
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            for tracer in self._tracers:
                tracer.supervisor.cancel()
            self._threads.shutdown(cancel_futures=True)

    @property
    def environment(self) -> dict[str, str]:
        return next((tracer.environment for tracer in self._tracers if tracer.environment), {})

    def submit(self, work: Callable[[Tracer, int], T]) -> Future[T]:
        """Run the work with the next idle worker's tracer and number."""

        def run() -> T:
            number = self._idle.get()
            try:
                return work(self._tracers[number], number)
            finally:
                self._idle.put(number)

        return self._threads.submit(run)
