"""Finds the arguments that an op declares as mutated but never writes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ...kernels.call import KernelCall
from ...kernels.intercept import MOST_SIGNATURES, OpInterceptor, Signatures
from ...kernels.memory import ONES, ZEROS
from ...kernels.variations import with_flipped_flags, with_larger_values
from ...model.timings import LeftUnwritten
from ...values.tensors import is_plain
from ..target.exercise import exercise
from .usage import Site
from .workload import Workload


class _WriteWatch(OpInterceptor):
    """Notes which declared arguments each op writes, in the target's calls and in variations of them."""

    def __init__(self) -> None:
        super().__init__(self._try)
        self._signatures = Signatures(MOST_SIGNATURES)
        self.seen_written: set[tuple[str, str]] = set()
        self.sizes: dict[str, Counter[str]] = defaultdict(Counter)
        self.trials: Counter[str] = Counter()

    def _try(self, call: KernelCall) -> None:
        for label in call.declared:
            self.sizes[call.name][label.parameter] += call.tensors[label].nbytes * is_plain(call.tensors[label])
        if not all(map(is_plain, call.tensors.values())):
            self.seen_written.update((call.name, label.parameter) for label in call.declared)  # it cannot be told
        if not self._is_in_doubt(call):
            return
        # A write may happen to change nothing, or depend on a flag.
        is_new = self._signatures.admits(call.name, call.arguments)
        for other in (call, *((with_larger_values(call), *with_flipped_flags(call)) if is_new else ())):
            if self._is_in_doubt(call) and (run := other.attempt(ZEROS)):
                contract = other.contract(run, other.attempt(ONES) if other.blank else None)
                labels = (*contract.written, *contract.written_in_place)
                self.seen_written.update((call.name, label.parameter) for label in labels)
                self.trials[call.name] += 1

    def _is_in_doubt(self, call: KernelCall) -> bool:
        return any((call.name, label.parameter) not in self.seen_written for label in call.declared)


def left_unwritten(workload: Workload, sites: Mapping[str, Sequence[Site]]) -> Iterator[LeftUnwritten]:
    if not any(of_op[0].call.op.mutates for of_op in sites.values()):
        return
    watch = _WriteWatch()
    if error := exercise(workload.subject, workload.call, watch):
        raise error
    for op, sizes in watch.sizes.items():
        unwritten = tuple(name for name, size in sizes.items() if size and (op, name) not in watch.seen_written)
        if unwritten and op in sites:
            yield LeftUnwritten(sites[op][0].call, unwritten, sum(map(sizes.__getitem__, unwritten)), watch.trials[op])
