"""One call of a custom op, which can be made again on copies of its arguments."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._torch import custom_ops, dispatch
from ..._torch.dispatch import Arguments, Overload
from ...model.audit import Op, OpCall, Sharing, Variation
from ...model.code import Frame
from ...values.copying import map_tensors
from ...values.tensors import same_bytes
from ...values.tolerance import Tolerance
from ...values.walk import leaves, tensors_in
from .. import randomness
from ..calls import spell
from ..describe import Describer
from ..literals import as_arguments
from ..subject import synchronize
from . import memory
from .exercise import exercise
from .memory import ONES, Allocations, Damage, Guarded


@dataclass
class Run:
    """What one call did. Arguments and outputs go by their labels, such as "`x`" and "output 1"."""

    result: Any
    outputs: dict[str, Any]
    drew_random_numbers: bool
    arguments: dict[str, torch.Tensor] = field(default_factory=dict)
    """As they were afterwards, if the op wrote them or says that it may."""
    written: list[str] = field(default_factory=list)
    aliases: list[tuple[str, Sharing, str]] = field(default_factory=list)
    overruns: list[tuple[str, str, Damage]] = field(default_factory=list)
    """Each with the tensor's label and spelling."""
    unseen: list[str] = field(default_factory=list)
    """Outputs that were allocated behind the dispatcher's back."""

    @property
    def values(self) -> dict[str, Any]:
        return self.outputs | self.arguments


@dataclass(frozen=True)
class Specimen:
    op: Overload
    arguments: Arguments
    variation: Variation = field(default_factory=Variation)
    describer: Describer | None = None

    @property
    def name(self) -> str:
        return str(self.op.name())

    @functools.cached_property
    def call(self) -> OpCall:
        assert self.describer
        return describe_call(self.op, self.arguments, self.variation, self.describer)

    @functools.cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        return labelled_tensors(self.arguments)

    @functools.cached_property
    def declared(self) -> list[str]:
        return list(labelled_tensors({name: self.arguments[name] for name in dispatch.declared_writes(self.op)}))

    @functools.cached_property
    def blank(self) -> list[str]:
        """Out-parameters that come straight from the target's `empty`, which the audit has filled."""
        filled = (label for label in self.declared if self.tensors[label].numel())
        return [label for label in filled if memory.holds_only(self.tensors[label], ONES)]

    @property
    def may_alias(self) -> bool:
        return dispatch.declares_aliases(self.op)

    def launch(self, allocations: Allocations, arguments: Arguments) -> Any:
        return allocations.inside(self.op, arguments)

    @functools.cached_property
    def tolerance(self) -> Tolerance:
        return Tolerance.estimated(self.tensors.values())

    def with_arguments(self, arguments: Arguments, variation: Variation) -> "Specimen":
        return dataclasses.replace(self, arguments=arguments, variation=variation)

    def contiguous(self, but: Collection[str] = ()) -> "Specimen":
        left = {id(self.tensors[label]) for label in but}
        arguments = map_tensors(lambda t: t if id(t) in left else t.contiguous(), dict(self.arguments))
        return self.with_arguments(arguments, self.variation)

    def copies(self, fresh: int, around: int) -> tuple[Arguments, dict[str, Guarded]]:
        copies = memory.guarded_copies(self.tensors.values(), around)
        for label in self.blank:
            memory.fill(copies[id(self.tensors[label])][0], fresh)
        arguments = map_tensors(lambda t: copies[id(t)][0] if id(t) in copies else t.clone(), dict(self.arguments))
        return arguments, {label: copies[id(t)][1] for label, t in self.tensors.items() if id(t) in copies}

    def run(self, fresh: int, around: int | None = None) -> Run:
        """With one byte in new memory, and the same or another around the arguments. It uses up no random number."""
        arguments, blocks = self.copies(fresh, fresh if around is None else around)
        allocations = Allocations(fresh, guard=True)
        synchronize()
        with randomness.preserved():
            before = randomness.fingerprint()
            result = self.launch(allocations, arguments)
            run = Run(result, labelled_outputs(result), drew_random_numbers=randomness.fingerprint() != before)
        synchronize()

        inputs = labelled_tensors(arguments)
        outputs = {label: value for label, value in run.outputs.items() if memory.holds_memory(value)}
        run.written = [label for label, tensor in inputs.items() if not same_bytes(self.tensors[label], tensor)]
        run.arguments = {label: inputs[label] for label in (*self.declared, *run.written)}
        run.aliases = [] if self.may_alias else list(_aliases(outputs, inputs))
        known = allocations.seen | {dispatch.storage_of(tensor) for tensor in inputs.values()}
        run.unseen = [label for label, tensor in outputs.items() if dispatch.storage_of(tensor) not in known]
        run.overruns = list(_overruns([*dict.fromkeys(blocks.values()), *allocations.guarded], outputs | inputs))
        return run


def labelled_tensors(arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {f"`{label}`": t for name, value in arguments.items() for label, t in tensors_in(value, name).items()}


def labelled_outputs(result: object) -> dict[str, Any]:
    return {f"`output{path}`" if path else "the output": value for path, value in leaves(result, "")}


def describe_op(op: Overload, describer: Describer) -> Op:
    name, implementation = op.name(), custom_ops.implementation(op)
    return Op(
        name,
        dispatch.declared_writes(op),
        describer.definition(implementation) if implementation else None,
        describer.definition(fake) if (fake := custom_ops.registered_fake(name)) else None,
        describer.definition(backward) if (backward := custom_ops.registered_backward(name)) else None,
        has_mutates_args=implementation is not None,
    )


def describe_call(
    op: Overload, arguments: Arguments, variation: Variation, describer: Describer, stack: tuple[Frame, ...] = ()
) -> OpCall:
    """Without a `stack`, to be called while the op's caller is still running."""
    tokens = custom_ops.constant_arguments(op.name())
    spelled = as_arguments(arguments, dispatch.keyword_only(op))
    spelled = tuple(dataclasses.replace(one, source=None) if one.name in tokens else one for one in spelled)
    return OpCall(describe_op(op, describer), stack or describer.stack_beneath(exercise.__code__), spelled, variation)


def _aliases(outputs: dict[str, torch.Tensor], inputs: dict[str, torch.Tensor]) -> Iterator[tuple[str, Sharing, str]]:
    owners = {dispatch.storage_of(tensor): (Sharing.INPUT, label) for label, tensor in inputs.items()}
    for label, tensor in outputs.items():
        if owner := owners.get(dispatch.storage_of(tensor)):
            yield label, *owner
        owners.setdefault(dispatch.storage_of(tensor), (Sharing.OUTPUT, label))


def _overruns(blocks: list[Guarded], tensors: dict[str, torch.Tensor]) -> Iterator[tuple[str, str, Damage]]:
    labels = {dispatch.storage_of(tensor): label for label, tensor in tensors.items()}
    for block in blocks:
        if damage := block.damage():
            view = block.views[0]
            yield labels.get(dispatch.storage_of(view), "a tensor that it allocates"), spell(view), damage
