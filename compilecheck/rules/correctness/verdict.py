"""What the correctness rules share: a finding that sets out its experiment, and the script that repeats it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...model.audit import Argument, Examined, Op, OpCall
from ...model.code import Frame
from ...model.events import Event, each
from ...model.kernels import Label, Part, Varied
from ...model.report import Finding, Severity
from ..paths import placed
from ..rule import Rule

_MOST_ARGUMENTS_SHOWN = 8
UNREACHED = "Your target may never call it this way, but any other caller can."


@dataclass(frozen=True)
class Verdict:
    finding: Finding
    script: str
    """Statements that fail while the fault is there. `engine/repro.py` defines the names that they use."""
    calls: tuple[tuple[Argument, ...], ...]
    op: Op | None = None
    """What the calls are made to, if not the target."""
    on_example: bool = True


def on_op(
    rule: Rule,
    call: OpCall,
    *,
    deed: str,
    observed: str,
    remedy: str,
    script: str,
    doubt: str | None = None,
    severity: Severity | None = None,
    at: Frame | None = None,
) -> Verdict:
    """`doubt` is why it may be harmless, and makes it a warning. `at` is the part of the op to fix."""
    doubt = doubt or (None if call.variation.from_caller else UNREACHED)
    finding = Finding(
        rule.id,
        severity or (Severity.WARNING if doubt else rule.severity),
        f"`{call.op.name}` {deed}",
        remedy,
        notes=(doubt,) if doubt else (),
        evidence=(_setting(call), observed),
    )
    return Verdict(
        placed(finding, call, at, call.op.definition),
        script,
        (call.arguments,),
        call.op,
        call.variation.kind is Varied.NOTHING,
    )


def _setting(call: OpCall) -> str:
    shown = [f"{one.name}={one.spelling}" for one in call.arguments[:_MOST_ARGUMENTS_SHOWN]]
    arguments = ", ".join(shown + ["..."] * (len(call.arguments) > len(shown)))
    spelled = f"`{call.op.name.rpartition('::')[2]}({arguments})`"
    if call.variation.kind is Varied.NOTHING:
        return f"On the example inputs, the target calls {spelled}."
    if not call.variation.from_caller:
        return f"It was called as {spelled}, with {call.variation.description}."
    return f"With {call.variation.description}, the target calls {spelled}."


def one_for_each_op(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """The gravest, and of those the first, which is the one closest to the example."""
    chosen: dict[str, Verdict] = {}
    for verdict in verdicts:
        assert verdict.op
        earlier = chosen.get(verdict.op.name)
        if earlier is None or not earlier.finding.severity.reaches(verdict.finding.severity):
            chosen[verdict.op.name] = verdict
    return list(chosen.values())


def doubt_about_size(call: OpCall, failures: Sequence[OpCall], events: Sequence[Event]) -> str | None:
    """A kernel that mishandles a tail is right for a round size. One that is written for one size never is."""
    if call.variation.kind is not Varied.SHAPE:
        return None
    tried = {one.variation for one in each(events, Examined) if one.op == call.op.name and one.variation.size}
    failed = {one.variation for one in failures if one.op.name == call.op.name}
    for size in sorted({one.size or 0 for one in tried}):
        of_size = {one for one in tried if one.size == size}
        if len(of_size) > 1 and of_size <= failed:
            return f"It fails for each size tried in place of {size}, so it may be meant for that size alone."
    return None


def expression_for(label: Label, arguments: str = "args") -> str:
    """Return the expression by which a script reaches the argument or the output."""
    path = "".join(re.findall(r"\[[0-9]+\]", label.path))
    return f"{arguments}[{label.parameter!r}]{path}" if label.part is Part.ARGUMENT else f"result{path}"
