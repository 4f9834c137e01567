"""Records what one call produced or changed, and finds where two such records differ."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...model.kernels import Label
from ...values import compare
from ...values.compare import Difference, Values
from ...values.snapshots import Snapshot
from ...values.tensors import is_plain
from ...values.tolerance import Tolerance
from .calls import Call

LARGEST_KEPT = 2**29


@dataclass(frozen=True)
class Ending:
    """Holds the state and arguments that a call has changed, for the next call to start from."""

    state: Snapshot
    arguments: Call | None
    """The arguments are given only if the call changed them."""
    size: int
    """Keeping it takes this many bytes."""


@dataclass
class Observation:
    outputs: dict[Label, Any] = field(default_factory=dict)
    afterwards: dict[Label, torch.Tensor] = field(default_factory=dict)
    """These are the tensors among the arguments and in the state, after the call and its backward."""
    numbers: dict[Label, float] = field(default_factory=dict)
    """These are the Python numbers among the arguments and in the state."""
    gradients: dict[Label, torch.Tensor] = field(default_factory=dict)
    untouched: set[Label] = field(default_factory=set)
    """These tensors of `afterwards` are as they were before the call."""
    overwritten: set[Label] = field(default_factory=set)
    """Only the backward wrote to these inputs. It has used their memory, and what it left there means nothing."""
    too_large: list[Label] = field(default_factory=list)
    """These containers were too large to open."""
    ran_backward: bool = False
    backward_error: Exception | None = None
    generators_used: frozenset[str] = frozenset()
    ending: Ending | None = None
    changes_state: bool = False
    is_whole: bool = True

    @property
    def values(self) -> dict[Label, Any]:
        return self.outputs | self.afterwards

    def without_large_values(self) -> "Observation":
        """Drop the values if they are large. Running again costs less than holding them while a backend copies them."""
        values = (value for what, value in (self.values | self.gradients).items() if what not in self.untouched)
        if sum(value.nbytes for value in values if isinstance(value, torch.Tensor) and is_plain(value)) <= LARGEST_KEPT:
            return self
        return replace(self, outputs={}, afterwards={}, gradients={}, ending=None, is_whole=False)

    def estimated_tolerance(self) -> Tolerance:
        return Tolerance.estimated(self.afterwards.values())


def paired(expected: Observation, actual: Observation) -> tuple[Values, Values]:
    """Return the values to compare. A tensor that only one of the calls has left behind is not among them."""
    shared = [what for what in expected.afterwards if what in actual.afterwards and what not in expected.overwritten]
    ours, theirs = (seen.outputs | {what: seen.afterwards[what] for what in shared} for seen in (expected, actual))
    if expected.ran_backward and not actual.backward_error:
        # Whether an unused input gets zeros or no gradient at all differs by design.
        for what, either in (actual.gradients | expected.gradients).items():
            zeros = either.new_zeros(()).expand(either.shape) if either.layout is torch.strided else either * 0
            ours[what], theirs[what] = expected.gradients.get(what, zeros), actual.gradients.get(what, zeros)
    return ours, theirs


def differences(expected: Observation, actual: Observation, tolerance: Tolerance) -> list[Difference]:
    return compare.differences(*paired(expected, actual), tolerance)


def differences_in_bookkeeping(expected: Observation, actual: Observation) -> list[Difference]:
    """Return what may be a cache or a counter that compiled code skips on purpose."""
    one_sided = expected.afterwards.keys() ^ actual.afterwards.keys()
    shared = expected.numbers.keys() & actual.numbers.keys()
    ours, theirs = (
        {what: value for what, value in seen.afterwards.items() if what in one_sided}
        | {what: number for what, number in seen.numbers.items() if what in shared}
        for seen in (expected, actual)
    )
    return compare.differences(ours, theirs, Tolerance(share=0.0).loosened())
