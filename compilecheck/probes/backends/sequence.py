"""Runs the example calls uncompiled, one after another, each in the state that the one before has left."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ...model.events import Emit, Unchecked
from ...model.request import format_size
from ...values.copying import like, map_tensors
from ...values.walk import walk
from ..target.calls import Call
from ..target.observation import LARGEST_KEPT, Ending, Observation
from ..target.subject import Subject, came_from_target


def run_uncompiled(subject: Subject, call: Call) -> Observation:
    # Functions that the target compiles itself run as plain Python too.
    with torch.compiler.set_stance("force_eager"):
        return subject.observe(subject.target, call)


@dataclass
class Step:
    call: Call
    reference: Observation
    continues: bool = False
    """It begins where the step before it ended."""


class Sequence:
    """Provides the steps. Compiled code gets each step's state from here too, so that rounding does not add up."""

    def __init__(self, subject: Subject, references: list[Observation], emit: Emit) -> None:
        """Take the `references` that come from running each example by itself."""
        self._subject, self._emit = subject, emit
        self._has_state = any(reference.changes_state for reference in references)
        self._steps = [] if self._has_state else list(map(Step, subject.calls, references))
        self._state, self._bytes = subject.state.first, 0
        self._carried: dict[int, Any] = {}
        """This holds what the tensors and containers of the examples have become, by their `id`."""
        self._continues = False

    def step(self, index: int) -> Step:
        """Return the step at this index. Past the last example, that example is repeated."""
        while len(self._steps) <= index:
            example = self._subject.calls[min(len(self._steps), len(self._subject.calls) - 1)]
            self._steps.append(self._next(example) if self._has_state else self._steps[-1])
        return self._steps[index]

    def _next(self, example: Call) -> Step:
        args, kwargs = map_tensors(lambda tensor: tensor, (example.args, example.kwargs), dict(self._carried))
        call = replace(example, args=args, kwargs=kwargs, state=self._state)
        try:
            reference = run_uncompiled(self._subject, call)
        except Exception as error:
            if not came_from_target(error):
                raise
            if not self._continues:  # the comparison tries again, and reports it
                return Step(call, Observation(is_whole=False))
            self._start_anew()  # as when a cache is full
            return self._next(example)
        step = Step(call, reference.without_large_values(), self._continues)
        if reference.ending:
            self._carry(example, reference.ending)
        return step

    def _carry(self, example: Call, ending: Ending) -> None:
        self._bytes += ending.size
        if self._bytes > LARGEST_KEPT:
            reason = f"what the calls change exceeds {format_size(LARGEST_KEPT)}B, so each starts from the first state"
            self._emit(Unchecked("later calls in sequence", reason))
            self._start_anew()
            return
        self._state, self._continues = ending.state, True
        if ending.arguments:
            before, after = (_parts_by_label(call) for call in (example, ending.arguments))
            originals = {id(after[label]): value for label, value in before.items() if label in after}
            detached = map_tensors(lambda tensor: _as_input(tensor, originals.get(id(tensor))), after)
            self._carried |= {id(value): detached[label] for label, value in before.items() if label in after}

    def _start_anew(self) -> None:
        self._state, self._carried, self._continues = self._subject.state.first, {}, False


def _parts_by_label(call: Call) -> dict[str, Any]:
    nodes = walk([(f"[{key!r}]", value) for key, value in (*enumerate(call.args), *call.kwargs.items())])
    return {node.label: node.value for node in nodes if node.scopes or isinstance(node.value, torch.Tensor)}


def _as_input(tensor: torch.Tensor, original: object) -> torch.Tensor:
    is_alike = isinstance(original, torch.Tensor) and original.dtype == tensor.dtype
    return like(original, tensor.detach()) if is_alike else tensor.detach()
