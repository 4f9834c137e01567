"""Holding a changed copy to the records of the original."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from ..._torch import entry, isolation
from ..._torch.dispatch import Arguments, Interceptor, Overload
from ...model.events import Emit
from ...model.studies import Launched, Replayed, Study
from ..audit.exercise import summary
from ..audit.memory import ZEROS
from ..subject import Observation, Subject
from .records import Record, observed, start_alike, uncompiled, variants_of


def replay(subject: Subject, study: Study, emit: Emit) -> None:
    start_alike(subject, study)
    variants = variants_of(subject)
    for trial in study.trials:
        emit(_held(study, trial, functools.partial(observed, subject, variants[trial - 1].make(), ZEROS)))


def replay_compiled(subject: Subject, study: Study, emit: Emit, scratch: str) -> None:
    """The first example, twice, before any uncompiled call has built whatever is lazy."""
    start_alike(subject, study)
    counter, example = _Counter(), subject.calls[0]
    with isolation.fresh_graph_caches(scratch), isolation.fresh_dynamo(), isolation.quiet():
        compiled = entry.compile_apart(subject.target, backend=entry.running_under("aot_eager", counter))
        for _ in range(2):
            counter.calls.clear()
            emit(_held(study, 1, functools.partial(subject.observe, compiled, example)))
    compiled_calls, counter.calls = counter.calls, Counter()
    with subject.fresh(example) as call, uncompiled(), counter:
        subject.target(*call.args, **call.kwargs)
    for op, count in counter.calls.items():
        emit(Launched(op, count, compiled_calls[op]))


def _held(study: Study, trial: int, run: Callable[[], Observation]) -> Replayed:
    try:
        seen = run()
    except Exception as error:
        return Replayed(trial, f"it raises {summary(error)}")
    return Replayed(trial, Record.load(study, trial).difference(seen))


class _Counter(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()

    def on_custom_op(self, op: Overload, arguments: Arguments) -> Any:
        self.calls[op.name()] += 1
        return super().on_custom_op(op, arguments)

    def on_wrapped_op(self, op: Overload) -> None:
        self.calls[op.name()] += 1
