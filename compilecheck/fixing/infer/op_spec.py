"""Infers what an op must declare, and which calls it must refuse."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ...model.fixing import Sample
from ...model.kernels import Returned, Varied
from .fakes import Fake, infer_fake, layout_condition
from .sizes import columns, parameter_of

_NAMES_A_STRIDE = re.compile(r"stride|pitch|^ld[a-z]?$", re.IGNORECASE)
_LARGEST_TILE = 1024


@dataclass(frozen=True)
class OpSpec:
    """Describes the contract of an op that is to be written. Tensors go by the names of their parameters."""

    written: tuple[str, ...]
    saw_no_write: bool
    """If no write was seen, to an argument or to an output, `written` lists every tensor."""
    contiguous: tuple[str, ...]
    """The kernel ignores the strides of these tensors."""
    guards: tuple[str, ...]
    """The kernel's result is garbage unless these conditions hold."""
    fake: Fake | None
    shared: tuple[int, ...]
    returned_input: str | None
    """The kernel always writes this tensor and returns it."""
    idle: tuple[str, ...]
    """No call read or wrote these tensors. Each may be a flag for a rare case."""
    unconfirmed: tuple[str, ...]
    """These tensors count as written although no write was seen: the idle, the integer and the absent ones."""
    fractional: tuple[str, ...]
    """These arguments were integers, and the kernel also takes them as floats."""
    dtypes: dict[str, str]
    """This gives the dtype of each tensor that had the same one in all the examples."""
    draws_random_numbers: bool
    is_differentiable: bool = False
    hidden_inputs: tuple[str, ...] = ()
    assumed_read_only: tuple[str, ...] = ()

    @property
    def fake_is_inferred(self) -> bool:
        """Return whether the fake was learned from samples, and so could be wrong for other calls."""
        return bool(self.fake and self.fake.learned_from)


def without_faults(samples: Sequence[Sample]) -> list[Sample]:
    whole = (sample for sample in samples if sample.kind is not Varied.FRACTION)
    return [sample for sample in whole if sample.kind is Varied.NOTHING or not sample.is_faulty]


def infer_op_spec(
    samples: Sequence[Sample],
    *,
    tensors: Sequence[str],
    objects: Sequence[str],
    is_told_strides: bool,
    can_return_input: bool,
    known_fake: Fake | None = None,
) -> OpSpec:
    """Infer the spec from samples, the example first. With `is_told_strides`, a copy would not match the arguments."""
    samples = [replace(sample, settings={**sample.settings, **dict.fromkeys(objects, "...")}) for sample in samples]
    example, given = samples[0], _parameters(label for sample in samples for label in sample.tensors)
    sound = without_faults(samples)
    same_dtype = [sample for sample in sound if sample.kind is not Varied.DTYPE]
    written = _parameters(label.path for sample in same_dtype for label in sample.contract.written)
    saw_no_write = not written and all(sample.is_blank for sample in same_dtype)

    refilled = [sample for sample in samples if sample.kind is Varied.VALUES and sample.variation.argument]
    read = _parameters(sample.variation.argument for sample in refilled if sample.differs)
    varied = _parameters(sample.variation.argument for sample in refilled)
    idle = () if saw_no_write else tuple(name for name in varied if name not in (*read, *written))

    is_told_strides |= any(map(_NAMES_A_STRIDE.search, example.settings))
    sensitive = () if is_told_strides else _ignoring_strides(samples)
    examples = [sample for sample in samples if sample.kind is Varied.NOTHING]
    contiguous = tuple(name for name in sensitive if all(_is_contiguous(sample, name) for sample in examples))
    valid = [sample for sample in sound if all(_is_contiguous(sample, name) for name in contiguous)]
    valid = [sample for sample in valid if sample.kind is not Varied.LAYOUT or not sample.differs]
    guards = (*_layout_guards(examples, [name for name in sensitive if name not in contiguous]), *_size_guards(samples))

    first, *others = {sample.contract.returned_input for sample in valid}
    returned_input = first.path if first and can_return_input and not others and first.path in written else None
    has_outputs = any(sample.contract.returned is not Returned.NOTHING for sample in examples) and not returned_input
    # A kernel may write labels or indices only for values that no trial had, such as a label of -100.
    integers = _parameters(label for label, layout in example.tensors.items() if "int" in layout.dtype)
    absent = [name for name in tensors if name not in given]
    unconfirmed = () if saw_no_write else tuple(name for name in (*integers, *idle) if name not in written)
    declared = {*written, *unconfirmed, *absent, *(given if saw_no_write else ())}
    dtypes = {label: {sample.tensors[label].dtype for sample in examples if label in sample.tensors} for label in given}
    return OpSpec(
        tuple(name for name in dict.fromkeys((*tensors, *given)) if name in declared),
        saw_no_write,
        contiguous,
        guards,
        known_fake or (infer_fake(valid) if has_outputs else None),
        () if returned_input else tuple(sorted({place for sample in valid for place in sample.contract.shared})),
        returned_input,
        idle,
        tuple(dict.fromkeys((*unconfirmed, *absent))),
        tuple(sample.variation.argument for sample in samples if sample.kind is Varied.FRACTION),
        {name: min(seen) for name, seen in dtypes.items() if len(seen) == 1},
        any(sample.contract.draws_random_numbers for sample in samples),
        assumed_read_only=tuple(name for name in given if name not in declared),
    )


def _parameters(labels: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(parameter_of, labels)))


def _ignoring_strides(samples: Sequence[Sample]) -> tuple[str, ...]:
    moved = (sample for sample in samples if sample.kind is Varied.LAYOUT)
    return _parameters(sample.variation.argument for sample in moved if sample.differs or sample.is_faulty)


def _is_contiguous(sample: Sample, name: str) -> bool:
    return all(layout.is_contiguous for label, layout in sample.tensors.items() if parameter_of(label) == name)


def _layout_guards(examples: Sequence[Sample], names: Sequence[str]) -> Iterator[str]:
    """Yield a guard for each tensor that the examples pass permuted, since the kernel may be written for that order."""
    for name in names:
        layouts = [sample.tensors[name] for sample in examples if name in sample.tensors]
        model = next((layout for layout in layouts if not layout.is_contiguous), None)
        if model and all(
            len(layout.shape) == len(model.shape) and layout.is_dense_in(model.order) for layout in layouts
        ):
            yield layout_condition(name, model)


def _size_guards(samples: Sequence[Sample]) -> list[str]:
    """Return the weakest divisibility conditions that let every sound call through and no faulty one."""
    resized = [sample for sample in samples if sample.kind in (Varied.NOTHING, Varied.TIED_SIZES, Varied.HELD_OUT)]
    faulty = {at for at, sample in enumerate(resized) if sample.is_faulty}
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
