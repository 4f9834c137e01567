"""Arguments that an op says it writes, and never does."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ..._torch import dispatch
from ..._torch.dispatch import Arguments, Overload
from ...model.timings import LeftUnwritten
from ...values.copying import map_tensors
from ...values.tensors import is_plain, same_bytes
from ...values.walk import tensors_in
from ..audit import memory
from ..audit.exercise import exercise
from ..audit.memory import ONES, ZEROS, Allocations
from ..audit.op_arguments import flipped_flags, stirred
from ..audit.specimen import Specimen
from ..audit.watcher import MOST_SIGNATURES, Signatures
from .usage import Site
from .workload import Workload


class _WriteWatch(Allocations):
    """Fills new memory, since a buffer that still holds the last result would seem unwritten."""

    def __init__(self) -> None:
        super().__init__(ONES)
        self._signatures = Signatures(MOST_SIGNATURES)
        self._watched: dict[int, tuple[str, str]] = {}
        self.written: set[tuple[str, str]] = set()
        self.sizes: dict[str, Counter[str]] = defaultdict(Counter)
        self.trials: Counter[str] = Counter()

    def on_custom_op(self, op: Overload, arguments: Arguments) -> Any:
        for argument in dispatch.declared_writes(op):
            self.sizes[op.name()][argument] += sum(one.nbytes for one in _tensors(arguments[argument]))
        if self._doubted(op, arguments) and self._signatures.admits(op.name(), arguments):
            for other in _others(Specimen(op, arguments)):
                if self._doubted(op, arguments):
                    self._try(op, other.copies(ZEROS, ZEROS)[0])
        return self._call(op, arguments)

    def on_torch_op(self, op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An in-place operation counts as a write, even if it changes no value."""
        for name in dispatch.declared_writes(op):
            storages = map(dispatch.storage_of, _tensors(dispatch.named(op, args, kwargs)[name]))
            self.written.update(self._watched[storage] for storage in storages if storage in self._watched)
        return super().on_torch_op(op, args, kwargs)

    def _doubted(self, op: Overload, arguments: Arguments) -> dict[str, list[torch.Tensor]]:
        names = (name for name in dispatch.declared_writes(op) if (op.name(), name) not in self.written)
        return {name: tensors for name in names if (tensors := _tensors(arguments[name]))}

    def _try(self, op: Overload, arguments: Arguments) -> None:
        try:
            self._call(op, arguments)
        except Exception:  # it refuses these arguments
            return

    def _call(self, op: Overload, arguments: Arguments) -> Any:
        doubted, outer = self._doubted(op, arguments), self._watched
        before = {name: [tensor.clone() for tensor in tensors] for name, tensors in doubted.items()}
        self._watched = outer | {
            dispatch.storage_of(tensor): (op.name(), name) for name, tensors in doubted.items() for tensor in tensors
        }
        try:
            result = self.inside(op, arguments)
        finally:
            self._watched = outer
        self.trials[op.name()] += 1
        self.written.update(
            (op.name(), name) for name in doubted if not all(map(same_bytes, before[name], doubted[name]))
        )
        return result


def _tensors(value: object) -> list[torch.Tensor]:
    return list(filter(memory.holds_memory, tensors_in(value).values()))


def _others(specimen: Specimen) -> Iterator[Specimen]:
    """Calls on which a write that happens to change nothing, or that depends on a flag, would show."""
    if all(map(is_plain, specimen.tensors.values())):
        yield specimen.with_arguments(map_tensors(stirred, dict(specimen.arguments)), specimen.variation)
        yield from flipped_flags(specimen)


def left_unwritten(workload: Workload, sites: Mapping[str, Sequence[Site]]) -> Iterator[LeftUnwritten]:
    if not any(of_op[0].call.op.mutates for of_op in sites.values()):
        return
    watch = _WriteWatch()
    if error := exercise(workload.subject, workload.call, watch):
        raise error
    for op, sizes in watch.sizes.items():
        unwritten = tuple(name for name, size in sizes.items() if size and (op, name) not in watch.written)
        if unwritten and op in sites:
            yield LeftUnwritten(sites[op][0].call, unwritten, sum(map(sizes.__getitem__, unwritten)), watch.trials[op])
