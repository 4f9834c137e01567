"""Finds the elements whose difference rounding can explain.

The target runs uncompiled several times, with a random error of the size of a rounding added at each operation. That
shows how far rounding moves each element of this very computation: through cancellation, ties and coarse dtypes. Unlike
a run in float64, it hands every kernel the dtypes that it was written for.

Those runs need a dispatch mode, which can itself change a result: it turns autocast off inside an op. They are
therefore held against a control run, which has the mode and no noise.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..._torch import dispatch, isolation
from ..._torch.dispatch import Arguments, Overload
from ...kernels.memory import ONES, ZEROS, Allocations
from ...model.log import log_error
from ...values.compare import Values, elements_of, gaps, is_inexact, wrong_elements
from ...values.copying import map_tensors
from ...values.tensors import at_least_float32, chunks, is_plain, packed_as_uint8, same_bytes
from ...values.tolerance import LAST_DIGITS, TF32_EPSILON
from ...values.walk import tensors_in
from ..target.calls import Call
from ..target.observation import Observation, paired
from ..target.subject import Subject, came_from_target

_MOST_ROUNDS, _MOST_IDLE_ROUNDS, _FEWEST_ROUNDS = 48, 16, 6
_MARGIN = 2
"""An element may differ by this many times the furthest that the noise has moved it."""
_WIDE_NOISE = 32
"""float32 and float64 get this many roundings of noise, since kernels and vectorized functions err by more than one."""
_SINGLE = 2**-23
_JUMPS_FOR_EACH_MISS = 20
_EXACT = frozenset({
    "abs", "amax", "amin", "aminmax", "arange", "argmax", "argmin", "cat", "ceil", "clamp", "clamp_max", "clamp_min",
    "clone", "constant_pad_nd", "embedding", "eq", "eye", "fill", "flip", "floor", "full", "full_like", "gather", "ge",
    "gt", "index", "index_copy", "index_put", "index_select", "le", "lift_fresh", "lift_fresh_copy", "lt",
    "masked_fill", "masked_select", "max", "max_pool2d_with_indices", "maximum", "min", "minimum", "ne", "neg",
    "new_full", "new_ones", "new_zeros", "ones", "ones_like", "relu", "repeat", "roll", "round", "scalar_tensor",
    "scatter", "select_backward", "sign", "slice_backward", "sort", "stack", "threshold_backward", "topk", "tril",
    "triu", "trunc", "where", "zero", "zeros", "zeros_like", "_local_scalar_dense", "_unsafe_view",
})  # fmt: skip
_WITHOUT_CANCELLATION = frozenset({
    "add", "div", "exp", "exp2", "log", "mul", "pow", "reciprocal", "rsqrt", "rsub", "sigmoid", "sqrt", "sub",
})  # fmt: skip
"""Any other elementwise function may cancel within itself, as `1 + erf(x)` does in `gelu`."""
_EXACT_ON_WHOLE_NUMBERS = frozenset({"add", "bmm", "cumsum", "mm", "mul", "rsub", "sub", "sum"})


class _Noise(Allocations):
    """Adds noise to each op's results. It also fills what `empty` returns, so that unwritten memory is seen to vary."""

    def __init__(self, round_: int | None) -> None:
        """Without a round, this is the control run, which adds no noise."""
        super().__init__(ZEROS if round_ is None or round_ % 2 else ONES)
        self._seed = round_
        self._generators: dict[torch.device, torch.Generator] = {}

    def on_custom_op(self, op: Overload, arguments: Arguments) -> Any:
        if dispatch.declares_aliases(op):
            return dispatch.call(op, arguments)
        written = dispatch.declared_writes(op)
        moved = {name: value if name in written else self._moved(value, 0.0) for name, value in arguments.items()}
        copies = [
            (tensor, twin, twin.clone())
            for name, value in arguments.items()
            for tensor, twin in zip(tensors_in(value).values(), tensors_in(moved[name]).values(), strict=True)
            if twin is not tensor
        ]
        result = dispatch.call(op, moved)
        for tensor, twin, before in copies:
            if not same_bytes(twin, before):  # the op does not declare this write
                tensor.data.copy_(twin)
        for tensor in tensors_in([arguments[name] for name in written]).values():
            self.move(tensor)
        return self._moved(result, 0.0)

    def on_higher_order_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._moved(op(*self._moved(args, 0.0), **kwargs), 0.0)

    def on_torch_op(self, op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, writes = op.overloadpacket.__name__.removesuffix("_"), dispatch.declared_writes(op)
        if name in ("_to_copy", "copy"):
            return self._converted(op(*args, **kwargs), source=args[name == "copy"])
        is_view = dispatch.declares_aliases(op) and not writes
        if (
            name in _EXACT
            or "empty" in name
            or is_view
            or dispatch.has_tag(op, "inplace_view")
            or not op.name().startswith("aten::")
        ):
            return super().on_torch_op(op, args, kwargs)
        if name in _EXACT_ON_WHOLE_NUMBERS and _rounds_nothing(op, args, kwargs):
            return op(*args, **kwargs)
        is_elementwise, least = dispatch.has_tag(op, "pointwise"), 0.0
        first = args[0] if args and isinstance(args[0], torch.Tensor) and _can_move(args[0]) else None
        if not is_elementwise and not writes:
            least = _noise_of_sums(name, args)
            args = (*self._moved(args[: _data_arguments(name, args)], least), *args[_data_arguments(name, args) :])
        cancels = name not in _WITHOUT_CANCELLATION if is_elementwise else "log_softmax" in name
        terms = at_least_float32(first).abs() + ("backward" not in name) if cancels and first is not None else None
        result = op(*args, **kwargs)
        for tensor in tensors_in(result).values():
            self.move(tensor, least, terms if terms is not None and terms.shape == tensor.shape else None)
        return result

    def _converted(self, result: torch.Tensor, source: object) -> torch.Tensor:
        is_converted = isinstance(source, torch.Tensor) and is_plain(source) and source.dtype != result.dtype
        if is_converted and _can_move(result) and not _are_equal(result, source):
            self.move(result)
        return result

    def _moved(self, value: Any, least: float) -> Any:
        def moved(tensor: torch.Tensor) -> torch.Tensor:
            if not _can_move(tensor) or _is_whole(tensor):
                return tensor
            twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
            self.move(twin.copy_(tensor), least)
            return twin

        return map_tensors(moved, value)

    def move(self, tensor: torch.Tensor, least: float = 0.0, terms: torch.Tensor | None = None) -> None:
        """Add noise in place. `terms` are the sizes of what may have cancelled on the way to each element."""
        if self._seed is None or not _can_move(tensor):
            return
        info = torch.finfo(tensor.dtype)
        size = info.eps * _WIDE_NOISE if info.bits >= 32 else info.eps
        size = max(size, least * (info.eps / _SINGLE if info.bits > 32 else 1))
        if tensor.device not in self._generators:
            self._generators[tensor.device] = torch.Generator(tensor.device).manual_seed(self._seed)
        for _, (part, *cancelled) in chunks(tensor.data, *([] if terms is None else [terms])):
            values = at_least_float32(part)
            reach = values.abs().add_(values != 0, alpha=info.tiny).mul_(size)
            reach = reach.add_(cancelled[0], alpha=min(info.eps, _SINGLE)) if cancelled else reach
            noise = torch.rand(part.shape, generator=self._generators[tensor.device], device=tensor.device)
            changed = reach.mul_(noise.mul_(2).sub_(1)) + values
            part.copy_(changed.where(changed.abs() <= info.max, values))


def _can_move(tensor: torch.Tensor) -> bool:
    is_inexact_ = is_plain(tensor) and is_inexact(tensor) and packed_as_uint8(tensor) is tensor and not tensor.is_conj()
    overlaps = is_inexact_ and any(
        step == 0 and size > 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return bool(is_inexact_ and tensor.numel() and not overlaps)


def _is_whole(tensor: torch.Tensor) -> bool:
    """Return whether it holds only whole numbers, which are exact and may be indices or counts."""
    return not tensor.is_complex() and not any(at_least_float32(part).frac().any() for _, (part,) in chunks(tensor))


def _rounds_nothing(op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether the op is exact on these whole numbers. Noise in a mask, times 1e9, would excuse any result."""
    tensors = tensors_in([args, kwargs]).values()
    if not all(is_plain(tensor) and (not is_inexact(tensor) or _is_whole(tensor)) for tensor in tensors):
        return False
    if any(isinstance(arg, torch.dtype) for arg in args):  # `mm` with an `out_dtype` takes no float64
        return False
    own_args, own_kwargs = map_tensors(torch.clone, (args, kwargs))
    if not _can_move(result := op(*own_args, **own_kwargs)) or not _is_whole(result):
        return False
    wide_args, wide_kwargs = map_tensors(lambda tensor: tensor.to(torch.float64, copy=True), (args, kwargs))
    return _are_equal(result, op(*wide_args, **{name: arg for name, arg in wide_kwargs.items() if name != "dtype"}))


def _are_equal(result: torch.Tensor, source: Any) -> bool:
    """Return whether the values are the same, whatever their dtypes and devices."""
    wide = torch.complex128 if result.is_complex() or source.is_complex() else torch.float64
    parts = (parts for _, parts in chunks(result.detach(), source.detach().expand_as(result)))
    return not any(gaps(ours.to(wide), theirs.to(wide)).any() for ours, theirs in parts)


def _data_arguments(name: str, args: Sequence[object]) -> int:
    """Return how many arguments get noise. Batch norm writes its running statistics undeclared, so they get none."""
    return 3 if "batch_norm" in name and "backward" not in name else len(args)


def _noise_of_sums(name: str, args: Sequence[object]) -> float:
    """Return the relative error of a float32 sum as long as this operation's, when its order changes."""
    tensors = [tensor for tensor in tensors_in(args).values() if is_plain(tensor)]
    is_product = name.endswith("mm") or "conv" in name or "attention" in name
    longest = max((max(tensor.shape, default=1) if is_product else tensor.numel() for tensor in tensors), default=1)
    allows_tf32 = torch.backends.cudnn.allow_tf32 if "conv" in name else torch.backends.cuda.matmul.allow_tf32
    is_tf32 = is_product and any(tensor.is_cuda for tensor in tensors) and allows_tf32
    return TF32_EPSILON if is_tf32 else _SINGLE * math.sqrt(longest)


class Rounding:
    """Holds which of the differing elements of two runs are still unexplained."""

    def __init__(self, subject: Subject, call: Call, reference: Observation, seen: Observation) -> None:
        self._subject, self._call, self._reference = subject, call, reference
        self._expected, self._actual = paired(reference, seen)
        self.excused: dict[object, torch.Tensor] = {}
        self._widest: dict[object, float] = {}
        self._jumps: Counter[object] = Counter()

    def measure(self, labels: Sequence[object]) -> bool:
        """Excuse what rounding explains in these values. Return false if the target does not run with the noise."""
        for what in filter(self._are_alike, labels):
            self._begin(what)
        left, last_progress, has_run = self._left(), 0, False
        if not left or (control := self._control(left)) is None:
            return not left
        for round_ in range(_MOST_ROUNDS):
            is_gross = any(count > max(self.excused[what].numel() / 4, 8) for what, count in left.items())
            if (
                not left
                or round_ - last_progress >= _MOST_IDLE_ROUNDS
                or (round_ >= _FEWEST_ROUNDS and (is_gross or not has_run))
            ):
                break
            if (values := self._run(round_)) is not None:
                has_run = True
                for what in left.keys() & control.keys():
                    self._excuse(what, control[what], values.get(what))
            before, left = left, self._left()
            last_progress = round_ if left != before else last_progress
        for what, count in left.items():
            # Where noise flips many elements by as much, it cannot be expected to flip the very ones that differ.
            if self._jumps[what] >= count * _JUMPS_FOR_EACH_MISS:
                self.excused[what].fill_(True)
        return has_run or not left

    def _are_alike(self, what: object, values: Values | None = None) -> bool:
        first, second = (elements_of(side.get(what)) for side in (self._expected, values or self._actual))
        return first is not None and second is not None and (first.shape, first.dtype) == (second.shape, second.dtype)

    def _begin(self, what: object) -> None:
        expected = self._elements(self._expected, what)
        self.excused[what] = torch.empty(expected.shape, dtype=torch.bool, device=expected.device)
        wrong = wrong_elements(what, self._expected[what], self._actual[what], LAST_DIGITS)
        for (_, (excused,)), (_, gap) in zip(chunks(self.excused[what]), wrong, strict=True):
            excused.copy_(gap == 0)
            self._widest[what] = max(self._widest.get(what, 0.0), float(gap.max()))

    def _left(self) -> dict[object, int]:
        counts = {what: mask.numel() - int(mask.count_nonzero()) for what, mask in self.excused.items()}
        return {what: count for what, count in counts.items() if count}

    def _control(self, labels: Iterable[object]) -> dict[object, torch.Tensor] | None:
        """Return these values from the control run. Those that equal the reference's share its memory."""
        if (values := self._run(None)) is None:
            return None
        alike = (what for what in labels if self._are_alike(what, {what: values.get(what)}))
        pairs = {what: (self._elements(self._expected, what), self._elements(values, what)) for what in alike}
        return {what: expected if same_bytes(expected, own) else own.clone() for what, (expected, own) in pairs.items()}

    def _run(self, round_: int | None) -> Values | None:
        noise = _Noise(round_)

        def run(*args: Any, **kwargs: Any) -> Any:
            for tensor in tensors_in([args, kwargs]).values():  # for a kernel that torch does not see
                if _can_move(tensor) and not _is_whole(tensor.detach()):
                    noise.move(tensor)
            with noise:
                return self._subject.target(*args, **kwargs)

        try:
            with isolation.uncompiled():
                seen = self._subject.observe(run, self._call, around_backward=noise)
        except Exception as error:
            if not came_from_target(error):
                raise
            log_error("The target, with noise,", error)
            return None
        return None if seen.backward_error and not self._reference.backward_error else paired(self._reference, seen)[1]

    def _excuse(self, what: object, control: torch.Tensor, noisy: object) -> None:
        if not self._are_alike(what, {what: noisy}):
            return
        tensors = (self._elements(side, what) for side in (self._expected, self._actual, {what: noisy}))
        jumps, widest = 0, 0.0
        for _, (excused, expected, actual, moved, unmoved) in chunks(self.excused[what], *tensors, control):
            gap, reach = gaps(expected, actual), _MARGIN * gaps(unmoved, moved)
            excused |= gap <= reach
            is_jump = reach > at_least_float32(expected).abs() / 2 if is_inexact(expected) else reach > 0
            jumps += int((is_jump & (reach >= self._widest[what]) & reach.isfinite()).count_nonzero())
            widest = max(widest, float(gap.where(~excused, 0).max()))
        self._jumps[what], self._widest[what] = max(jumps, self._jumps[what] * (widest == self._widest[what])), widest

    @staticmethod
    def _elements(values: Values, what: object) -> torch.Tensor:
        elements = elements_of(values[what])
        assert elements is not None
        return elements
