"""What an op must declare, and what it must refuse."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ...model.fixing import Sample
from ...model.kernels import Returned, Varied
from .fakes import Fake, infer_fake, layout_condition
from .sizes import columns

_NAMES_A_STRIDE = re.compile(r"stride|pitch|^ld[a-z]?$", re.IGNORECASE)
_LARGEST_TILE = 1024


@dataclass(frozen=True)
class OpSpec:
    """Tensors go by the names of their parameters."""

    written: tuple[str, ...]
    saw_no_write: bool
    """Neither to an argument nor to an output, so `written` is every tensor."""
    contiguous: tuple[str, ...]
    """Those whose strides the kernel ignores."""
    guards: tuple[str, ...]
    """Conditions without which the kernel's result is garbage."""
    fake: Fake | None
    shared: tuple[int, ...]
    returned_input: str | None
    """The one that it always writes and hands back."""
    idle: tuple[str, ...]
    """Those that no call read or wrote. Each may be a flag for a rare case."""
    unconfirmed: tuple[str, ...]
    """Those that count as written although no write was seen: the idle, the integer and the absent ones."""
    fractional: tuple[str, ...]
    """The arguments that were integers, and that it also takes as floats."""
    dtypes: dict[str, str]
    """The dtype of each tensor that had the same one in all the examples."""
    draws_random_numbers: bool
    is_differentiable: bool = False
    hidden_inputs: tuple[str, ...] = ()
    assumed_read_only: tuple[str, ...] = ()

    @property
    def is_fitted(self) -> bool:
        """Whether its fake was learned from calls, and so could be wrong for others."""
        return bool(self.fake and self.fake.learned_from)


def parameter_of(label: str) -> str:
    return label.partition("[")[0]


def without_faults(samples: Sequence[Sample]) -> list[Sample]:
    whole = (one for one in samples if one.kind is not Varied.FRACTION)
    return [one for one in whole if one.kind is Varied.NOTHING or not one.is_faulty]


def infer_op_spec(
    samples: Sequence[Sample],
    *,
    tensors: Sequence[str],
    objects: Sequence[str],
    is_told_strides: bool,
    can_return_input: bool,
    known_fake: Fake | None = None,
) -> OpSpec:
    """The first sample is the example. With `is_told_strides`, a copy would not match the other arguments."""
    samples = [replace(one, settings={**one.settings, **dict.fromkeys(objects, "...")}) for one in samples]
    example, given = samples[0], _parameters(label for sample in samples for label in sample.tensors)
    sound = without_faults(samples)
    written = _parameters(label.path for one in sound if one.kind is not Varied.DTYPE for label in one.contract.written)
    saw_no_write = not written and all(one.is_blank for one in sound if one.kind is not Varied.DTYPE)

    refilled = [one for one in samples if one.kind is Varied.VALUES and one.variation.argument]
    read = _parameters(one.variation.argument for one in refilled if one.differs)
    idle = (
        ()
        if saw_no_write
        else tuple(
            name for name in _parameters(one.variation.argument for one in refilled) if name not in (*read, *written)
        )
    )

    is_told_strides |= any(map(_NAMES_A_STRIDE.search, example.settings))
    sensitive = () if is_told_strides else _ignoring_strides(samples)
    examples = [one for one in samples if one.kind is Varied.NOTHING]
    contiguous = tuple(name for name in sensitive if all(_is_contiguous(one, name) for one in examples))
    valid = [one for one in sound if all(_is_contiguous(one, name) for name in contiguous)]
    valid = [one for one in valid if one.kind is not Varied.LAYOUT or not one.differs]
    guards = (*_layout_guards(examples, [one for one in sensitive if one not in contiguous]), *_size_guards(samples))

    first, *others = {one.contract.returned_input for one in valid}
    returned_input = first.path if first and can_return_input and not others and first.path in written else None
    has_outputs = any(one.contract.returned is not Returned.NOTHING for one in examples) and not returned_input
    # A kernel may write labels or indices only for values that no trial had, such as a label of -100.
    integers = _parameters(label for label, layout in example.tensors.items() if "int" in layout.dtype)
    absent = [name for name in tensors if name not in given]
    unconfirmed = () if saw_no_write else tuple(name for name in (*integers, *idle) if name not in written)
    declared = {*written, *unconfirmed, *absent, *(given if saw_no_write else ())}
    dtypes = {label: {one.tensors[label].dtype for one in examples if label in one.tensors} for label in given}
    return OpSpec(
        tuple(name for name in dict.fromkeys((*tensors, *given)) if name in declared),
        saw_no_write,
        contiguous,
        guards,
        known_fake or (infer_fake(valid) if has_outputs else None),
        () if returned_input else tuple(sorted({place for one in valid for place in one.contract.shared})),
        returned_input,
        idle,
        tuple(dict.fromkeys((*unconfirmed, *absent))),
        tuple(one.variation.argument for one in samples if one.kind is Varied.FRACTION),
        {name: min(seen) for name, seen in dtypes.items() if len(seen) == 1},
        any(one.contract.draws_random_numbers for one in samples),
        assumed_read_only=tuple(name for name in given if name not in declared),
    )


def _parameters(labels: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(parameter_of, labels)))


def _ignoring_strides(samples: Sequence[Sample]) -> tuple[str, ...]:
    moved = (one for one in samples if one.kind is Varied.LAYOUT)
    return _parameters(one.variation.argument for one in moved if one.differs or one.is_faulty)


def _is_contiguous(sample: Sample, name: str) -> bool:
    return all(layout.is_contiguous for label, layout in sample.tensors.items() if parameter_of(label) == name)


def _layout_guards(examples: Sequence[Sample], names: Sequence[str]) -> Iterator[str]:
    """The examples pass these in another order of dimensions, which may be the one that the kernel is written for."""
    for name in names:
        layouts = [one.tensors[name] for one in examples if name in one.tensors]
        model = next((one for one in layouts if not one.is_contiguous), None)
        if model and all(len(one.shape) == len(model.shape) and one.is_dense_in(model.order) for one in layouts):
            yield layout_condition(name, model)


def _size_guards(samples: Sequence[Sample]) -> list[str]:
    """The weakest conditions of divisibility that let every sound call through and no faulty one."""
    resized = [one for one in samples if one.kind in (Varied.NOTHING, Varied.TIED_SIZES, Varied.HELD_OUT)]
    faulty = {at for at, one in enumerate(resized) if one.is_faulty}
    refusals: dict[str, set[int]] = {}
    for name, values in sorted(columns(resized).items(), key=lambda column: ".numel()" not in column[0]):
        good = {value for at, value in enumerate(values) if at not in faulty}
        for tile in range(2, min(*good, _LARGEST_TILE) + 1) if len(good) > 1 else ():
            if not any(value % tile for value in good):
                refusals[f"{name} % {tile} == 0"] = {at for at in faulty if values[at] % tile}
    guards = []
    while faulty:
        best = max(refusals, key=lambda guard: len(refusals[guard] & faulty), default=None)
        if best is None or not refusals[best] & faulty:
            return []
        guards.append(best)
        faulty -= refusals[best]
    return guards
