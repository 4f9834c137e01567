"""Defines `compilecheck.bench`, which times a live callable."""

import dataclasses
import gc
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..commands.bench import with_timings
from ..commands.results.blame import faults_of_environment
from ..commands.results.judge import judge
from ..model.events import CheckerFailed, Event, InputsChosen
from ..model.request import DEFAULT_BENCH_SECONDS, BenchTask, CompileOptions, Limits
from ..settings.ignores import without_ignored
from ..settings.policy import Policy
from .arguments import Arguments, call_of, several, validated
from .report import CheckReport


def bench(
    fn: Callable[..., Any],
    args: Arguments = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backends: Iterable[str] = ("inductor",),
    dynamic: bool | None = None,
    mode: str | None = None,
    seconds: float = DEFAULT_BENCH_SECONDS,
    ignore: Iterable[str] = (),
    fail_on: str = "error",
) -> CheckReport:
    """Time `fn(*args, **kwargs)` uncompiled and compiled in this process, and say where the time goes.

    The timings are in `report.result.bench`. CUDA graphs are timed only if `mode` asks for them, since a failed capture
    would leave this process unable to use its GPU.
    """
    fn = validated(fn, kwargs)
    from .._torch.observer import unwatched
    from ..kernels import randomness
    from ..probes.bench.run import bench as time_subject
    from ..probes.target.calls import spelled
    from ..probes.target.describe import Describer, environment, find_roots
    from ..probes.target.printing import silenced
    from ..probes.trace import subject_for

    options, policy = (
        CompileOptions.validated(several(backends), dynamic, mode),
        Policy.validated(fail_on, several(ignore)),
    )
    task, call = BenchTask.validated(seconds, False, Limits()), call_of(args, kwargs or {})
    name, describer = getattr(fn, "__name__", type(fn).__name__), Describer(find_roots(os.getcwd()))
    events: list[Event] = [InputsChosen("the caller", spelled(call))]
    was_frozen = gc.get_freeze_count() > 0
    try:
        with unwatched(), silenced(), randomness.preserved():
            time_subject(subject_for(fn, name, [call], describer, events.append), options, task, events.append, None)
    except Exception as error:  # the report shows it as an internal error
        events.append(CheckerFailed(describer.failure(error)))
    finally:
        if not was_frozen:
            gc.unfreeze()
    result = judge(name, events, options, policy, faults_of_environment(events, sys.executable))
    result = with_timings(without_ignored(result, policy, os.getcwd()), events)
    print(result.output or "", end="")
    return CheckReport("bench", environment(), (dataclasses.replace(result, output=None),))
