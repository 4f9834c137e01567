"""Defines `compilecheck.check`, which runs the checks of `trace` on a live callable."""

import dataclasses
import functools
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..commands.audit import with_audit
from ..commands.results.blame import faults_of_environment
from ..commands.results.judge import judge
from ..commands.results.library_calls import with_library_calls_merged
from ..model.events import CheckerFailed, Event, InputsChosen, Unchecked
from ..model.request import BACKENDS, CompileOptions
from ..runner.trials import trial_timeout
from ..settings.ignores import without_ignored
from ..settings.policy import Policy
from .arguments import Arguments, call_of, several, validated
from .report import CheckReport


def check(
    fn: Callable[..., Any],
    args: Arguments = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backends: Iterable[str] = BACKENDS,
    dynamic: bool | None = None,
    mode: str | None = None,
    quick: bool = False,
    more_calls: Iterable[Arguments] = (),
    ignore: Iterable[str] = (),
    fail_on: str = "error",
) -> CheckReport:
    """Compile `fn(*args, **kwargs)` with `fullgraph=True` and name every cause of failure.

    `fn` is called several times in this process. The arguments, its parameters and buffers, their
    gradients, the random number generators and what torch has already compiled are left as they were.
    `more_calls` are further tuples of positional arguments, which show whether it keeps recompiling.
    `quick` skips the audit of its custom ops.

    Raises `UsageError` for a wrong argument. An exception from `fn` is reported, not raised.
    """
    report, _ = check_from(
        os.getcwd(), Policy(), fn, args, kwargs,
        backends=backends, dynamic=dynamic, mode=mode, quick=quick, more_calls=more_calls, ignore=ignore,
        fail_on=fail_on,
    )  # fmt: skip
    return report


def check_from(
    start: str,
    policy: Policy,
    fn: Callable[..., Any],
    args: Arguments = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backends: Iterable[str] = BACKENDS,
    dynamic: bool | None = None,
    mode: str | None = None,
    quick: bool = False,
    more_calls: Iterable[Arguments] = (),
    ignore: Iterable[str] = (),
    fail_on: str | None = None,
) -> tuple[CheckReport, Policy]:
    """Run `check` with paths relative to `start`. Also return the policy, as `ignore` and `fail_on` amend it."""
    fn = validated(fn, kwargs)
    from .._torch.gpu import gpu_works
    from .._torch.observer import unwatched
    from ..commands.live_audit import prepare_for_forks, start_trials
    from ..probes.target.calls import spelled
    from ..probes.target.describe import Describer, environment, find_roots
    from ..probes.target.printing import silenced
    from ..probes.trace import subject_for, trace

    options = CompileOptions.validated(several(backends), dynamic, mode, quick)
    policy = Policy.validated(policy.fail_on.value if fail_on is None else fail_on, (*policy.ignored, *several(ignore)))
    calls = [call_of(arguments, kwargs or {}) for arguments in (args, *more_calls)]
    name = getattr(fn, "__name__", type(fn).__name__)
    describer = Describer(find_roots(start))

    events: list[Event] = [InputsChosen("the caller", spelled(calls[0]), len(calls))]
    began = time.monotonic()
    try:
        with unwatched(), silenced():
            prepare_for_forks()
            subject = subject_for(fn, name, calls, describer, events.append)
            trace(subject, options, events.append)
            trials = functools.partial(start_trials, subject, dynamic)
            events = with_audit(events, options, trials, trial_timeout(time.monotonic() - began))
            if gpu_works():
                subject.state.first.restore()
    except Exception as error:  # the report shows it as an internal error
        events.append(CheckerFailed(describer.failure(error)))
    events.append(
        Unchecked("crashes, and first-call work that has already run", "they need a fresh process, as `trace` has")
    )
    result = judge(name, events, options, policy, faults_of_environment(events, sys.executable))
    result = with_library_calls_merged(without_ignored(result, policy, start))
    print(result.output or "", end="")
    return CheckReport("trace", environment(), (dataclasses.replace(result, output=None),)), policy
