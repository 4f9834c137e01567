"""Represents one live call of a kernel, which can be replayed on copies of its arguments."""

import abc
import collections
import dataclasses
import functools
import inspect
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .._torch import dispatch
from .._torch.dispatch import Arguments
from .._torch.gpu import synchronize
from ..model.kernels import Alias, Contract, Label, Layout, Part, Returned, Sharing, Variation, Varied
from ..model.log import may_raise
from ..values.copying import map_tensors
from ..values.spelling import spell
from ..values.tensors import bits, is_plain, same_bytes
from ..values.tolerance import Tolerance
from ..values.walk import leaves, tensors_in
from . import memory, randomness
from .memory import ONES, Allocations, Damage, Guarded


@dataclass
class Run:
    """Holds what one replay of a call returned and wrote."""

    result: Any
    outputs: dict[Label, Any]
    drew_random_numbers: bool
    arguments: dict[Label, torch.Tensor] = field(default_factory=dict)
    """These are the tensors that the kernel wrote or may write, as they were after the call."""
    written: list[Label] = field(default_factory=list)
    written_in_place: list[Label] = field(default_factory=list)
    aliases: list[Alias] = field(default_factory=list)
    overruns: list[tuple[Label, str, Damage]] = field(default_factory=list)
    """Each overrun has the tensor's label, its dtype and shape as text, and the extent of the writes."""
    unseen: list[Label] = field(default_factory=list)
    """These outputs were allocated without the dispatcher."""

    @property
    def values(self) -> dict[Label, Any]:
        return self.outputs | self.arguments


@dataclass(frozen=True)
class KernelCall(abc.ABC):
    """Holds a kernel and its arguments. Each kind of kernel has a subclass."""

    kernel: Any
    arguments: Arguments
    variation: Variation = field(default_factory=Variation)

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @property
    @abc.abstractmethod
    def declared(self) -> list[Label]:
        """Return the tensors that the kernel is allowed to write."""

    @abc.abstractmethod
    def launch(self, allocations: Allocations, arguments: Arguments) -> Any:
        """Call the kernel so that the dispatch mode sees what it allocates."""

    @property
    def may_alias(self) -> bool:
        return False

    def has_tag(self, name: str) -> bool:
        return False

    @property
    def strided(self) -> list[Label]:
        """Return the tensors in an unusual layout that a contiguous copy could stand in for."""
        # A kernel may rightly read around a slice that its caller has made, so only our own offsets count.
        has_offsets = self.variation.kind is Varied.OFFSET
        tensors = self.tensors.items()
        return [label for label, arg in tensors if not arg.is_contiguous() or (has_offsets and arg.storage_offset())]

    @functools.cached_property
    def tensors(self) -> dict[Label, torch.Tensor]:
        return labelled_tensors(self.arguments)

    @functools.cached_property
    def blank(self) -> list[Label]:
        """Return the out-parameters that come straight from an `empty`, which the interceptor has filled."""
        filled = (label for label in self.declared if self.tensors[label].numel())
        return [label for label in filled if memory.holds_only(self.tensors[label], ONES)]

    @functools.cached_property
    def tolerance(self) -> Tolerance:
        return Tolerance.estimated(self.tensors.values())

    def varied(self, arguments: Arguments, variation: Variation) -> "KernelCall":
        return dataclasses.replace(self, arguments=arguments, variation=variation)

    def contiguous(self, but: Collection[Label] = ()) -> "KernelCall":
        packed = {id(self.tensors[label]) for label in self.strided if label not in but}

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.clone(memory_format=torch.contiguous_format) if id(tensor) in packed else tensor

        return self.varied(map_tensors(convert, dict(self.arguments)), self.variation)

    def copies(self, fresh: int, around: int) -> tuple[Arguments, dict[Label, Guarded]]:
        """Return the arguments, with each tensor copied to memory between two guard bands."""
        copies = memory.guarded_copies(self.tensors.values(), around)
        for label in self.blank:
            memory.fill(copies[id(self.tensors[label])][0], fresh)
        arguments = map_tensors(
            lambda arg: copies[id(arg)][0] if id(arg) in copies else arg.clone(), dict(self.arguments)
        )
        return arguments, {label: copies[id(arg)][1] for label, arg in self.tensors.items() if id(arg) in copies}

    def run(self, fresh: int, around: int | None = None) -> Run:
        """Replay the call with one byte in new memory, and the same or another byte around the arguments."""
        arguments, blocks = self.copies(fresh, fresh if around is None else around)
        allocations = Allocations(fresh, guard=True)
        synchronize()
        with randomness.preserved():
            before = randomness.fingerprint()
            result = self.launch(allocations, arguments)
            run = Run(result, labelled_outputs(result), drew_random_numbers=randomness.fingerprint() != before)
        synchronize()

        inputs = labelled_tensors(arguments)
        storages = {label: dispatch.storage_of(tensor) for label, tensor in inputs.items()}
        outputs = {label: value for label, value in run.outputs.items() if memory.holds_memory(value)}
        run.written = [label for label, tensor in inputs.items() if not same_bytes(self.tensors[label], tensor)]
        run.written_in_place = [label for label, storage in storages.items() if storage in allocations.written]
        run.arguments = {label: inputs[label] for label in (*self.declared, *run.written)}
        run.aliases = [] if self.may_alias else list(_aliases(outputs, inputs))
        known = allocations.seen | set(storages.values())
        run.unseen = [label for label, tensor in outputs.items() if dispatch.storage_of(tensor) not in known]
        run.overruns = list(_overruns([*dict.fromkeys(blocks.values()), *allocations.guarded], outputs | inputs))
        return run

    def attempt(self, fresh: int, around: int | None = None) -> Run | None:
        """Replay the call, and return `None` if the kernel refuses it."""
        with may_raise(self.name):
            return self.run(fresh, around)
        return None

    def contract(self, on_zeros: Run, on_ones: Run | None = None) -> Contract:
        """Work out the contract from a run on memory that held zeros and, if there is one, a run on the other byte."""
        # An out-parameter that was refilled with zeros differs from the original without having been written.
        written = [
            label for label in on_zeros.written if label not in self.blank or bits(on_zeros.arguments[label]).any()
        ]
        aliases = [*on_zeros.aliases, *(_reused_outputs(on_zeros, on_ones) if on_ones else ())]
        inputs = (alias.other for alias in aliases if alias.other and alias.sharing is Sharing.INPUT)
        return Contract(
            tuple(dict.fromkeys([*written, *(on_ones.written if on_ones else ())])),
            tuple(on_zeros.written_in_place),
            tuple(aliases),
            _returned(on_zeros.result),
            tuple(layout_of(value) for value in on_zeros.outputs.values() if _is_plain_tensor(value)),
            tuple(at for at, label in enumerate(on_zeros.outputs) if any(alias.output == label for alias in aliases)),
            next((label for label in inputs if on_zeros.result is on_zeros.arguments.get(label)), None),
            on_zeros.drew_random_numbers,
        )


class CustomOpCall(KernelCall):
    @property
    def name(self) -> str:
        return str(self.kernel.name())

    @functools.cached_property
    def declared(self) -> list[Label]:
        return list(labelled_tensors({name: self.arguments[name] for name in dispatch.declared_writes(self.kernel)}))

    @property
    def may_alias(self) -> bool:
        return dispatch.declares_aliases(self.kernel)

    def has_tag(self, name: str) -> bool:
        return dispatch.has_tag(self.kernel, name)

    def launch(self, allocations: Allocations, arguments: Arguments) -> Any:
        return allocations.inside(self.kernel, arguments)


class FunctionCall(KernelCall):
    """Calls a Python function that launches native code. It has no schema, so it may write any argument."""

    @property
    def name(self) -> str:
        return str(self.kernel.__qualname__)

    @property
    def declared(self) -> list[Label]:
        return list(self.tensors)

    @functools.cached_property
    def blank(self) -> list[Label]:
        # Indices that are all -1 look like the filling too.
        return [label for label in super().blank if not memory.may_be_index(self.tensors[label])]

    @property
    def strided(self) -> list[Label]:
        """A number among the arguments may be a tensor's stride or offset, and would not fit a copy of it."""
        numbers = {leaf for _, leaf in leaves(dict(self.arguments), "") if type(leaf) is int and leaf > 1}

        def is_told(tensor: torch.Tensor) -> bool:
            return bool(numbers & {*(() if tensor.is_contiguous() else tensor.stride()), tensor.storage_offset()})

        return [label for label in super().strided if not is_told(self.tensors[label])]

    def launch(self, allocations: Allocations, arguments: Arguments) -> Any:
        bound = inspect.BoundArguments(inspect.signature(self.kernel), collections.OrderedDict(arguments))
        with allocations, torch.no_grad():
            return self.kernel(*bound.args, **bound.kwargs)


def labelled_tensors(arguments: Mapping[str, Any]) -> dict[Label, torch.Tensor]:
    paths = (pair for name, value in arguments.items() for pair in tensors_in(value, name).items())
    return {Label(Part.ARGUMENT, path): tensor for path, tensor in paths}


def labelled_outputs(result: object) -> dict[Label, Any]:
    return {Label(Part.OUTPUT, path): value for path, value in leaves(result, "")}


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tuple(tensor.stride()), str(tensor.dtype), tensor.device.type)


def _is_plain_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and is_plain(value)


def _returned(result: object) -> Returned:
    if result is None:
        return Returned.NOTHING
    items = result if isinstance(result, list | tuple) else [result]
    if not (items and all(map(_is_plain_tensor, items))):
        return Returned.OTHER
    kinds: dict[type, Returned] = {list: Returned.LIST, tuple: Returned.TUPLE}
    return Returned.TENSOR if isinstance(result, torch.Tensor) else kinds.get(type(result), Returned.OTHER)


def _aliases(outputs: dict[Label, torch.Tensor], inputs: dict[Label, torch.Tensor]) -> Iterator[Alias]:
    owners = {dispatch.storage_of(tensor): (Sharing.INPUT, label) for label, tensor in inputs.items()}
    for label, tensor in outputs.items():
        if owner := owners.get(dispatch.storage_of(tensor)):
            yield Alias(label, *owner)
        owners.setdefault(dispatch.storage_of(tensor), (Sharing.OUTPUT, label))


def _reused_outputs(first: Run, second: Run) -> Iterator[Alias]:
    for label, earlier in first.outputs.items():
        later: Any = second.outputs.get(label)
        if memory.holds_memory(earlier) and memory.holds_memory(later) and earlier.data_ptr() == later.data_ptr():
            yield Alias(label, Sharing.EARLIER_CALL)


def _overruns(blocks: list[Guarded], tensors: dict[Label, torch.Tensor]) -> Iterator[tuple[Label, str, Damage]]:
    labels = {dispatch.storage_of(tensor): label for label, tensor in tensors.items()}
    for block in blocks:
        if damage := block.damage():
            view = block.views[0]
            yield labels.get(dispatch.storage_of(view), Label(Part.ALLOCATED)), spell(view), damage
