"""Defines `compilecheck.check`, which runs the checks of `trace` on a live callable."""

import functools
import importlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from ._torch.version import require_supported
from .commands.audit import with_audit
from .commands.results.blame import faults_of_environment
from .commands.results.judge import judge
from .commands.results.library_calls import with_library_calls_merged
from .model.errors import UsageError
from .model.events import CheckerFailed, Event, InputsChosen, Unchecked
from .model.report import Finding, Outcome, Report, Result
from .model.request import BACKENDS, CompileOptions
from .render import json_, text
from .runner.trials import trial_timeout
from .settings.ignores import without_ignored
from .settings.policy import Policy

if TYPE_CHECKING:
    from .probes.target.calls import Call

Arguments: TypeAlias = Sequence[Any] | Mapping[str, Any] | torch.Tensor


@dataclass(frozen=True, repr=False)
class CheckReport(Report):
    """Holds the report on one callable. It prints as `compilecheck trace` does, and is true if it passed."""

    @property
    def result(self) -> Result:
        return self.results[0]

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.result.findings

    @property
    def passed(self) -> bool:
        return self.result.outcome is Outcome.PASS

    def to_json(self) -> str:
        return json_.render(self)

    def to_text(self, *, verbose: bool = False) -> str:
        return text.render(self, verbose=verbose)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.to_text().rstrip()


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
    if not callable(fn):
        raise UsageError(f"fn must be callable, and is of type {type(fn).__name__}.")
    if isinstance(fn, type):
        if not issubclass(fn, torch.autograd.Function):
            raise UsageError(f"fn is the class {fn.__name__}; pass an instance of it.")
        fn = fn.apply  # type: ignore[attr-defined]
    if not isinstance(kwargs, Mapping | None):
        raise UsageError(f"kwargs must be a dict, not a {type(kwargs).__name__}.")
    require_supported()
    # Before our own modules: loading it wakes the pytest plugin, which would find them half imported.
    importlib.import_module("torch._dynamo")
    from ._torch.gpu import gpu_works
    from ._torch.observer import unwatched
    from .commands.live_audit import start_trials
    from .probes.target.calls import spelled
    from .probes.target.describe import Describer, environment, find_roots
    from .probes.trace import subject_for, trace

    options = CompileOptions.validated(_several(backends), dynamic, mode, quick)
    policy = Policy.validated(
        policy.fail_on.value if fail_on is None else fail_on, (*policy.ignored, *_several(ignore))
    )
    calls = [_call(arguments, kwargs or {}) for arguments in (args, *more_calls)]
    name = getattr(fn, "__name__", type(fn).__name__)
    describer = Describer(find_roots(start))

    events: list[Event] = [InputsChosen("the caller", spelled(calls[0]), len(calls))]
    began = time.monotonic()
    try:
        with unwatched():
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
    return CheckReport("trace", environment(), (result,)), policy


def _several(names: Iterable[str]) -> Iterable[str]:
    return (names,) if isinstance(names, str) else names


def _call(arguments: Arguments, kwargs: Mapping[str, Any]) -> "Call":
    """Make a call from arguments in any form that `example_inputs()` may return."""
    from .probes.target.calls import Call

    if isinstance(arguments, torch.Tensor):  # unpacking it would pass its rows
        return Call((arguments,), dict(kwargs))
    if isinstance(arguments, Mapping):
        return Call((), {**arguments, **kwargs})
    if not isinstance(arguments, list | tuple):
        raise UsageError(f"arguments must come in a tuple, or keywords in a dict, not a {type(arguments).__name__}.")
    return Call(tuple(arguments), dict(kwargs))
