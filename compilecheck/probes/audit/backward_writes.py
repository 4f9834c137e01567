"""Finds each backward that writes to what it is given, and whether that changes a gradient of the target."""

from collections.abc import Iterator
from typing import Any

from ..._torch import isolation
from ..._torch.dispatch import Arguments
from ...kernels.call import labelled_tensors
from ...kernels.passes import SAVED, Proceed, is_kept, passes_intercepted
from ...model.audit import BackwardWrote, KernelKind, OpCall
from ...model.events import Event
from ...model.kernels import Label, Part
from ...values.compare import first_difference
from ...values.copying import copied, map_tensors
from ...values.spelling import as_arguments
from ...values.tensors import is_plain, same_bytes
from ..target.observation import Observation
from ..target.subject import Subject
from .describing import described_pass
from .discovery import Kernels


class BackwardWrites:
    def __init__(self, subject: Subject, kernels: Kernels) -> None:
        self._subject, self._kernels = subject, kernels
        self._writes: dict[Any, tuple[OpCall, Label]] = {}

    def events(self) -> Iterator[Event]:
        call = self._subject.calls[0]
        safe = self._observed(list(self._kernels.functions))
        tolerance = safe.estimated_tolerance()
        inputs = as_arguments(self._subject.named_arguments(call), call.kwargs)
        for function, (described, label) in list(self._writes.items()):
            as_it_is = self._observed([other for other in self._kernels.functions if other is not function])
            found = first_difference(safe.gradients, as_it_is.gradients, tolerance)
            if found and first_difference(safe.gradients, self._observed(list(self._writes)).gradients, tolerance):
                found = None  # two equal runs disagree
            yield BackwardWrote(described, label, f"in {found.what}, {found.detail}" if found else None, inputs)

    def _observed(self, on_copies: list[Any]) -> Observation:
        intercepted = passes_intercepted(on_copies, lambda _, arguments, proceed: proceed(arguments), self._on_backward)
        with isolation.uncompiled(), intercepted:
            return self._subject.observe(self._subject.target, self._subject.calls[0])

    def _on_backward(self, function: Any, arguments: Arguments, proceed: Proceed) -> Any:
        """Run the backward on copies of its incoming gradients and its saved tensors, and note which it writes."""
        given = {
            name: value for name, value in arguments.items() if name == SAVED or not is_kept(Label(Part.ARGUMENT, name))
        }
        # A backward may use a saved parameter as such, to reach its `grad` or an attribute.
        kept = {id(tensor): tensor for tensor in self._subject.kept_tensors}
        copies = map_tensors(lambda tensor: copied(tensor.detach()), given, kept)
        result, before = proceed({**arguments, **copies}), labelled_tensors(given)
        for label, after in labelled_tensors(copies).items():
            if function not in self._writes and is_plain(after) and not same_bytes(before[label], after):
                stack = self._kernels.functions[function].stack
                described = described_pass(function, KernelKind.BACKWARD, given, stack, self._subject.describer)
                self._writes[function] = described, label
        return result
