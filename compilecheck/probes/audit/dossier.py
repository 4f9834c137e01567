"""What the audit has learnt about one op."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch

from ...model.kernels import Label
from .sizes import Agreements


@dataclass(frozen=True)
class Precedent:
    """A call on the example inputs."""

    agreements: Agreements
    output_shapes: list[torch.Size]


@dataclass
class Dossier:
    skipped: str | None = None
    """Why it is left alone, if it is."""
    was_examined: bool = False
    uses_gpu: bool = False
    overruns: bool = False
    is_unsteady: bool = False
    """Equal calls have given different results."""
    precedents: dict[int, Precedent] = field(default_factory=dict)
    """By how many of its calls came before."""
    _orders: set[tuple[Label, tuple[int, ...]]] = field(default_factory=set)

    def note_layout(self, label: Label, tensor: torch.Tensor) -> None:
        self._orders.add((label, _order(tensor)))

    def is_usual_layout(self, label: Label, tensor: torch.Tensor) -> bool:
        """Whether it is dense, with its dimensions in an order that the example has too."""
        return bool(order := _order(tensor)) and (label, order) in self._orders


Dossiers = defaultdict[str, Dossier]


def _order(tensor: torch.Tensor) -> tuple[int, ...]:
    order = tuple(tensor.dim_order())
    return order if tensor.permute(order).is_contiguous() else ()
