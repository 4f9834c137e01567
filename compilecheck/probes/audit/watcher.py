"""Chooses, as the target runs, which calls of its ops to experiment on."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from ...kernels.intercept import OpInterceptor, Signatures
from ...model.kernels import Variation
from ...values.tensors import is_plain
from . import memory
from .dossier import Dossiers
from .exercise import OwnError
from .memory import ZEROS, Allocations, Communicates
from .specimen import KernelCall


class Watcher(OpInterceptor):
    """Hands each new call to `experiment`, with the number of that op's earlier calls."""

    def __init__(
        self,
        variation: Variation,
        signatures: Signatures,
        dossiers: Dossiers,
        experiment: Callable[[KernelCall, int], None],
    ) -> None:
        super().__init__(self._consider, variation)
        self._signatures, self._dossiers, self._experiment = signatures, dossiers, experiment
        self._counts: Counter[str] = Counter()

    def _consider(self, call: KernelCall) -> None:
        dossier = self._dossiers[call.name]
        self._counts[call.name] += 1
        if not all(map(is_plain, call.tensors.values())):
            dossier.skipped = "it takes a sparse, nested, quantized, meta or subclassed tensor"
        elif not dossier.skipped and self._signatures.admits(call.name, call.arguments):
            try:
                self._experiment(call, self._counts[call.name] - 1)
            except Communicates:
                dossier.skipped = "it communicates with other ranks"
            except Exception as error:
                raise OwnError from error

    def proceed(self, call: KernelCall) -> Any:
        dossier = self._dossiers[call.name]
        if not dossier.overruns or dossier.skipped or call.may_alias:
            return call.launch(Allocations(ZEROS), call.arguments)  # what it leaves unwritten is the same in every run
        run = call.run(ZEROS)  # between guard bands, where its stray writes do no harm
        for label, written in run.arguments.items():
            memory.copy_into(call.tensors[label], written)
        return run.result
