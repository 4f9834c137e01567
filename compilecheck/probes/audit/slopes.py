"""Compares a backward pass with finite differences, allowing for rounding, kinks and noise."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ...kernels import randomness
from ...values.tensors import largest, unravel

_STEPS = (2**-5, 2**-7.5, 2**-10)
_HALF_PRECISION_STEPS = (2**-2.6, 2**-3.2, 2**-3.8)
"""Steps are shares of the element's size. Slopes that agree across all of them are no accident of rounding."""
_MOST_SAMPLES = 12
_SEARCHES = 4
_MOST_ELEMENTS_RUN = 2**24
"""Larger tensors get fewer samples and no searches, since each costs several calls."""
_LONGEST_CALL = 0.02
"""So do calls that take longer than this many seconds, as those in Triton's interpreter do."""

Index = tuple[int, ...]
Forward = Callable[[torch.Tensor], Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Sample:
    index: Index
    given: float
    measured: float
    step: float
    is_wrong: bool


class Slopes:
    """Measures the slopes of the sum of the outputs times `weights`, along single elements of one input."""

    def __init__(
        self, forward: Forward, tensor: torch.Tensor, weights: Sequence[torch.Tensor], epsilon: float = 0.0
    ) -> None:
        """Take `epsilon` for how coarsely the kernel rounds inside, if that is coarser than its dtypes."""
        self._forward, self._tensor, self._weights = forward, tensor.detach(), weights
        self._generator = torch.Generator().manual_seed(randomness.SEED)
        self._centre = forward(self._tensor)
        self._finite = [output.isfinite() for output in self._centre]
        self._epsilon = max(epsilon, *(torch.finfo(value.dtype).eps for value in (tensor, *self._centre)))
        self._shares = _STEPS if self._epsilon < 1e-6 else _HALF_PRECISION_STEPS
        self._typical = largest(self._tensor) / 3 or 1.0
        self._spread = largest(self._tensor - self._tensor.flatten()[0]) or math.inf
        loudest = max(largest(out) * largest(weight) for out, weight in zip(self._centre, weights, strict=True))
        self._one_rounding = loudest * self._epsilon
        began = time.perf_counter()
        self._jitter = 4 * self._change(forward(self._tensor))[2]  # with atomics, two calls already disagree
        self._is_slow = time.perf_counter() - began > _LONGEST_CALL

    def samples(self, gradient: torch.Tensor | None, share: float = 0.0) -> list[Sample]:
        """Return the samples that are clear enough to judge. Each may be off by a `share` of a typical gradient."""
        self._slack = (
            0.0 if gradient is None else share * float(gradient.float().nan_to_num(0, 0, 0).square().mean()) ** 0.5
        )
        indices = self._indices(gradient)
        samples: list[Sample] = []
        for index in indices:
            value, given = float(self._tensor[index]), 0.0 if gradient is None else float(gradient[index])
            # A float that gets no gradient and is a whole number may be an index.
            if math.isfinite(value + given) and not (gradient is None and value.is_integer()):
                samples += filter(None, [self._sample(index, value, given)])
        # Coarse rounding inside a kernel also looks flat, but only here and there, and never smooth elsewhere.
        flat = sum(sample.is_wrong and not sample.measured for sample in samples)
        is_believable = 2 * flat > len(indices) or 4 * sum(bool(sample.measured) for sample in samples) > len(indices)
        if is_believable:
            return samples
        return [sample for sample in samples if sample.measured or not sample.is_wrong or self._is_ignored(sample)]

    def _is_ignored(self, sample: Sample) -> bool:
        """Return whether the outputs stay the same for very different values of the element."""
        others = (0.0, 3 * self._typical, -3 * self._typical)
        return not any(self._change(self._forward(self._moved(sample.index, value)))[2] for value in others)

    def _indices(self, gradient: torch.Tensor | None) -> list[Index]:
        tensor = self._tensor
        affordable = _MOST_ELEMENTS_RUN // (tensor.numel() + sum(output.numel() for output in self._centre))
        affordable = min(affordable, _MOST_SAMPLES // 2) if self._is_slow else affordable
        drawn = torch.randint(tensor.numel(), (4 * _MOST_SAMPLES,), generator=self._generator, device="cpu").tolist()
        ends = [0, tensor.numel() - 1, int(tensor.argmax()), int(tensor.argmin())]
        if gradient is not None:  # which may be zero almost everywhere
            ends[:0] = int(gradient.argmax()), int(gradient.argmin())
        positions = list(dict.fromkeys([*ends, *drawn]))[: min(max(affordable, 2), _MOST_SAMPLES)]
        if gradient is not None and affordable > _MOST_SAMPLES and tensor.numel() > len(positions):
            found: list[int] = []
            for _ in range(_SEARCHES):
                found.append(self._furthest_off(gradient, found))
            positions += found
        indices = [unravel(position, tensor) for position in positions]
        if tensor.dim() > 1 and tensor.shape[-1] == tensor.shape[-2] and torch.allclose(tensor, tensor.mT):
            indices = [(*index[:-1], index[-2]) for index in indices]  # it may have to stay symmetric
        return list(dict.fromkeys(indices))

    def _furthest_off(self, gradient: torch.Tensor, found: list[int]) -> int:
        """Move many elements at once, and keep the half of them for which the gradient predicts the outcome worse."""
        values = self._tensor.flatten()
        signs = torch.randint(2, values.shape, generator=self._generator, device="cpu").to(values) * 2 - 1
        steps = signs * self._shares[1] * values.abs().clamp(min=self._typical).clamp(max=self._spread)
        steps[found] = 0

        def prediction_error(start: int, end: int) -> float:
            ahead, behind = values.clone(), values.clone()
            ahead[start:end] += steps[start:end]
            behind[start:end] -= steps[start:end]
            rise, fall = (self._change(self._forward(moved.view(gradient.shape)))[0] for moved in (ahead, behind))
            return rise - fall - float(((ahead - behind).double() * gradient.flatten()).nansum())

        start, end = 0, len(values)
        whole = prediction_error(start, end)
        while end - start > 1:
            first = prediction_error(start, middle := (start + end) // 2)
            is_first = abs(first) >= abs(whole - first)
            start, end, whole = (start, middle, first) if is_first else (middle, end, whole - first)
        return start

    def _sample(self, index: Index, value: float, given: float) -> Sample | None:
        size = min(max(abs(value), self._typical), self._spread)
        # Each output that depends on the element is rounded, whether or not a small step shows in it.
        _, reach, _ = self._change(self._forward(self._moved(index, value + math.copysign(size, value))))
        slopes: list[float] = []
        noise = step = 0.0
        for share in self._shares:
            unseen = self._one_rounding * (share if reach > 0 else 1) / 4 + self._jitter
            pair = [self._slope(index, value, side * share * size, reach, unseen) for side in (1, -1)]
            loudest = max(noise for _, noise in pair)
            if not all(math.isfinite(slope) for slope, _ in pair) or math.isnan(loudest):
                return None
            if loudest > 0.25 * max(abs(given), *(abs(slope) for slope, _ in pair)):
                break  # a smaller step only drowns deeper
            slopes += [slope for slope, _ in pair]
            noise, step = loudest, share * size
        if len(slopes) < 4:
            return None
        low, high = min(slopes), max(slopes)
        if high - low > max(0.25 * abs(low), 0.25 * abs(high), min(0.05 * abs(given), 2 * noise)):
            return None  # a kink, a jump, noise, or a function that turns within a step
        margin = (high - low) / 2 + noise + self._slack + 0.01 * max(abs(low), abs(high))
        return Sample(index, given, sum(slopes[-2:]) / 2, step, not low - margin <= given <= high + margin)

    def _moved(self, index: Index, value: float) -> torch.Tensor:
        moved = self._tensor.clone()
        moved[index] = value
        return moved

    def _slope(self, index: Index, value: float, step: float, reach: float, unseen: float) -> tuple[float, float]:
        """Return the slope over one step, and the most that rounding can have added to it."""
        moved = self._moved(index, value + step)
        taken = float(moved[index]) - value
        change, magnitude, _ = self._change(self._forward(moved))
        noise = self._epsilon * max(magnitude, reach) + unseen
        return (change / taken, noise / abs(taken)) if taken else (math.nan, math.nan)

    def _change(self, outputs: Sequence[torch.Tensor]) -> tuple[float, float, float]:
        """Return the weighted sum of the changes, and the norms of the changed outputs and of the changes."""
        total = squares = spread = 0.0
        for centre, finite, output, weight in zip(self._centre, self._finite, outputs, self._weights, strict=True):
            if output.shape != centre.shape:
                return math.nan, math.nan, math.nan
            changed = ((output != centre) & finite).flatten().nonzero()
            before, after, by = (tensor.take(changed).double() for tensor in (centre, output, weight))
            changes = (after - before) * by
            sums = torch.stack([changes.sum(), (before * by).norm(), changes.norm()]).tolist()  # one wait for a GPU
            total, squares, spread = total + sums[0], squares + sums[1] * sums[1], spread + sums[2] * sums[2]
        return total, math.sqrt(squares), math.sqrt(spread)
