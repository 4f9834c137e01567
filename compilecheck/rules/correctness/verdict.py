"""Builds the result of a correctness rule: a finding that describes its experiment, and a script that repeats it."""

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
_OTHER_DTYPE = "No example has this dtype. If the kernel is not meant for it, have it raise."


@dataclass(frozen=True)
class Verdict:
    finding: Finding
    script: str
    """This code fails while the fault is there. `commands/results/repro.py` supplies the names that it uses."""
    calls: tuple[tuple[Argument, ...], ...]
    op: Op | None = None
    """The calls are made to this op, or to the target if it is `None`."""
    on_example: bool = True


def on_op(
    rule: Rule,
    call: OpCall,
    *,
    problem: str,
    observed: str,
    remedy: str,
    script: str,
    caveat: str | None = None,
    severity: Severity | None = None,
    at: Frame | None = None,
) -> Verdict:
    """Return a verdict on an op, to be fixed `at` that frame. A `caveat`, why it may be harmless, makes a warning."""
    caveat = caveat or (None if call.variation.from_caller else UNREACHED)
    caveat = caveat or (_OTHER_DTYPE if call.variation.kind is Varied.DTYPE else None)
    finding = Finding(
        rule.id,
        severity or (Severity.WARNING if caveat else rule.severity),
        f"`{call.op.name}` {problem}",
        remedy,
        notes=(caveat,) if caveat else (),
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
    shown = [f"{argument.name}={argument.spelling}" for argument in call.arguments[:_MOST_ARGUMENTS_SHOWN]]
    arguments = ", ".join(shown + ["..."] * (len(call.arguments) > len(shown)))
    spelled = f"`{call.op.name.rpartition('::')[2]}({arguments})`"
    if call.variation.kind is Varied.NOTHING:
        return f"On the example inputs, the target calls {spelled}."
    if not call.variation.from_caller:
        return f"It was called as {spelled}, with {call.variation.description}."
    return f"With {call.variation.description}, the target calls {spelled}."


def one_for_each_op(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """Return the most severe verdict for each op. Among equals the first wins, as it is closest to the example."""
    chosen: dict[str, Verdict] = {}
    for verdict in verdicts:
        assert verdict.op
        earlier = chosen.get(verdict.op.whole_name)
        if earlier is None or not earlier.finding.severity.reaches(verdict.finding.severity):
            chosen[verdict.op.whole_name] = verdict
    return list(chosen.values())


def size_caveat(call: OpCall, failures: Sequence[OpCall], events: Sequence[Event]) -> str | None:
    """Return a caveat if every other size fails. A kernel that only mishandles a tail would pass at a round size."""
    if call.variation.kind is not Varied.SHAPE:
        return None
    tried = {event.variation for event in each(events, Examined) if event.op == call.op.name and event.variation.size}
    failed = {failure.variation for failure in failures if failure.op.name == call.op.name}
    for size in sorted({variation.size or 0 for variation in tried}):
        of_size = {variation for variation in tried if variation.size == size}
        if len(of_size) > 1 and of_size <= failed:
            return f"It fails for each size tried in place of {size}, so it may be meant for that size alone."
    return None


def expression_for(label: Label, arguments: str = "args") -> str:
    """Return the expression by which a script reaches the argument or the output."""
    path = "".join(re.findall(r"\[[0-9]+\]", label.path))
    return f"{arguments}[{label.parameter!r}]{path}" if label.part is Part.ARGUMENT else f"result{path}"
