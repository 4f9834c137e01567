"""Checks the gradients of one call of an op, or of an `autograd.Function`."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...kernels import randomness
from ...kernels.call import labelled_tensors
from ...kernels.layouts import expanded, interleaved, transposed
from ...model.audit import GradientDiffered, GradientLayoutMattered, OpCall
from ...model.events import Event, Unchecked
from ...model.kernels import Label
from ...model.log import log_error, may_raise
from ...model.request import format_size
from ...values.compare import first_difference
from ...values.copying import like, map_tensors
from ...values.tensors import is_plain
from ...values.tolerance import TF32_EPSILON, Tolerance
from ...values.walk import tensors_in
from ..target.exercise import summary
from ..target.gradients import incoming_gradients
from .slopes import Sample, Slopes

MOST_DIFFERENTIATED = 2
"""This many distinct calls of each op or function are differentiated."""
_MOST_INPUTS = 6
_LARGEST = 256 * 2**20
_WIDENED_SHARE, _TF32_SHARE = 0.02, 0.01
"""A backward may round to half precision or to TF32 inside, and be off by this share of a typical gradient."""
_DROWNED = "rounding, kinks or noise drown out its finite differences"
_ONE_DISAGREES = "one of its finite differences disagrees with it, which may be a kink or a fault"


@dataclass(frozen=True)
class RecordedCall:
    """Holds a call that the target has made, so that it can be replayed."""

    name: str
    function: Callable[[Mapping[str, Any]], Any]
    arguments: Mapping[str, Any]
    describe: Callable[[], OpCall]
    ops: Collection[str]
    """These are the kernels that it runs. It has none if it consists of torch's own operations."""


def snapshot(arguments: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return copies that later writes cannot reach, or `None` if they would be too large."""
    if sum(tensor.nbytes for tensor in labelled_tensors(arguments).values() if is_plain(tensor)) > _LARGEST:
        return None
    return dict(map_tensors(lambda arg: arg.detach().clone().requires_grad_(arg.requires_grad), dict(arguments)))


def too_large(name: str) -> Unchecked:
    return Unchecked(f"the backward of `{name}`", f"its arguments are larger than {format_size(_LARGEST)}B")


def _can_be_weighed(output: torch.Tensor) -> bool:
    return is_plain(output) and output.is_floating_point() and output.itemsize > 1


def _can_judge(samples: Sequence[Sample], tensor: torch.Tensor) -> bool:
    """Return whether two samples are wrong, or two are right and none is wrong. One alone may be an accident."""
    return len([sample for sample in samples if sample.is_wrong] or samples) >= min(2, tensor.numel())


class Derivatives:
    def __init__(self, recorded: RecordedCall, is_used: Callable[[int, torch.Tensor], bool]) -> None:
        """Take `is_used` to tell which outputs get a gradient in the target. A backward may ignore saved statistics."""
        self._name, self._function, self._describe = recorded.name, recorded.function, recorded.describe
        self._arguments = arguments = recorded.arguments
        self._recorded, self._is_used, self._is_widened = recorded, is_used, False
        needed = {label: arg for label, arg in labelled_tensors(arguments).items() if arg.requires_grad and arg.numel()}
        self._inputs, self._has_more = dict(list(needed.items())[:_MOST_INPUTS]), len(needed) > _MOST_INPUTS

    def events(self) -> Iterator[Event]:
        tensors = labelled_tensors(self._arguments).values()
        if not all(map(is_plain, tensors)) or any(tensor.is_complex() for tensor in self._inputs.values()):
            yield self._unchecked("its arguments are not all real, dense tensors")
            return
        try:
            self._gradients = self._backward(lambda gradient: gradient)
        except Exception as error:  # the user's forward or backward may raise anything
            yield self._unchecked(f"on copies of its arguments it raises {summary(error)}")
            return
        if self._gradients and self._has_more:
            yield Unchecked(f"further gradients of `{self._name}`", f"only {_MOST_INPUTS} arguments are differentiated")
        if self._gradients:
            yield from self._with_strided_gradients() if self._recorded.ops else ()
            yield from (self._widened() or self)._against_slopes()

    def _widened(self) -> "Derivatives | None":
        """Return the same call in float32, if it is in half precision and the kernel computes the same that way.

        Finite differences in half precision show only gross errors.
        """
        halves = (torch.float16, torch.bfloat16)
        if not any(tensor.dtype in halves for tensor in self._inputs.values()):
            return None

        def widen(tensor: torch.Tensor) -> torch.Tensor:
            return like(tensor, tensor.detach().float()) if tensor.dtype in halves else tensor

        wide = Derivatives(replace(self._recorded, arguments=map_tensors(widen, dict(self._arguments))), self._is_used)
        try:
            wide._gradients, wide._is_widened = wide._backward(lambda gradient: gradient), True
            expected, actual = ([*call._call({}), *call._gradients.values()] for call in (self, wide))
            narrowed = [got if got is None else got.to(wanted) for wanted, got in zip(expected, actual, strict=True)]
        except Exception as error:  # a kernel may refuse a dtype in any way
            log_error(f"{self._name} in float32", error)
            return None
        tolerance = Tolerance.estimated(self._inputs.values())
        return None if first_difference(dict(enumerate(expected)), dict(enumerate(narrowed)), tolerance) else wide

    def _call(self, replacements: Mapping[int, torch.Tensor]) -> list[torch.Tensor]:
        """Call the function on copies, since it may write to its arguments, with the same random numbers each time."""
        copies = map_tensors(lambda arg: replacements.get(id(arg), arg.detach()).clone(), dict(self._arguments))
        with randomness.preserved():
            return list(tensors_in(self._function(copies)).values())

    def _backward(self, lay_out: Callable[[torch.Tensor], torch.Tensor]) -> dict[Label, torch.Tensor | None]:
        sources = {id(tensor): tensor.detach().requires_grad_() for tensor in self._inputs.values()}
        outputs = self._call(sources)
        differentiable = ((at, out) for at, out in enumerate(outputs) if out.grad_fn and _can_be_weighed(out))
        self._places = [at for at, output in differentiable if self._is_used(at, output)]
        roots = [outputs[at] for at in self._places]
        if not roots:
            return {}
        pairs = zip(roots, incoming_gradients(roots), strict=True)
        self._weights = [weight.where(root.isfinite(), 0).contiguous() for root, weight in pairs]  # NaN has no slope
        incoming = [lay_out(weight.clone()) for weight in self._weights]
        wanted = [sources[id(tensor)] for tensor in self._inputs.values()]
        with torch.autograd.set_multithreading_enabled(False), randomness.preserved():
            gradients = torch.autograd.grad(roots, wanted, incoming, allow_unused=True)
        return dict(zip(self._inputs, gradients, strict=True))

    def _with_strided_gradients(self) -> Iterator[Event]:
        tolerance = Tolerance.estimated([*self._weights, *self._inputs.values()]).loosened()
        for lay_out in (transposed, interleaved, expanded):

            def packed(gradient: torch.Tensor, lay_out: Any = lay_out) -> torch.Tensor:
                return lay_out(gradient).contiguous()

            found = is_steady = None
            with may_raise(f"The backward of {self._name} with a strided gradient"):
                expected = self._backward(packed) if lay_out is expanded else self._gradients
                found = first_difference(expected, self._backward(lay_out), tolerance)
                is_steady = found and not first_difference(expected, self._backward(packed), tolerance)
            if found and is_steady:
                is_launch = f"{self._name}.backward" in self._recorded.ops
                yield GradientLayoutMattered(self._describe(), tuple(self._places), found.what, found.detail, is_launch)
                return

    def _against_slopes(self) -> Iterator[Event]:
        for label, tensor in self._inputs.items():
            gradient = self._gradients[label]
            gradient = None if gradient is None else gradient.to_dense()

            def forward(moved: torch.Tensor, tensor: torch.Tensor = tensor) -> Sequence[torch.Tensor]:
                # With gradients on, since a forward may take another path without them.
                others = {id(source): source.detach().requires_grad_() for source in self._inputs.values()}
                with may_raise(f"{self._name} on other values"):
                    outputs = self._call(others | {id(tensor): moved.detach().requires_grad_()})
                    return [outputs[at].detach() for at in self._places]
                return [torch.full_like(weight, torch.nan) for weight in self._weights]

            share = _WIDENED_SHARE if self._is_widened else _TF32_SHARE * tensor.is_cuda
            samples = Slopes(forward, tensor, self._weights).samples(gradient, share) if tensor.itemsize > 1 else []
            if not _can_judge(samples, tensor) and tensor.is_cuda and tensor.dtype == torch.float32:
                samples = Slopes(forward, tensor, self._weights, TF32_EPSILON).samples(gradient, _WIDENED_SHARE)
            wrong = [sample for sample in samples if sample.is_wrong]
            if not _can_judge(samples, tensor):
                if gradient is not None:
                    yield self._unchecked(_ONE_DISAGREES if wrong else _DROWNED)
            elif wrong:
                worst = max(wrong, key=lambda sample: abs(sample.given - sample.measured))
                is_flat = 2 * sum(not sample.measured for sample in wrong) > len(wrong)
                is_substitute = is_flat or self._is_made_up(tensor, gradient) or self._ignores_an_output()
                if is_substitute and not self._recorded.ops:
                    continue  # its author has written that out in torch's own operations
                yield GradientDiffered(
                    self._describe(), tuple(self._places), label, worst.index, worst.given, worst.measured, worst.step,
                    len(wrong), len(samples), is_substitute,
                )  # fmt: skip

    def _is_made_up(self, tensor: torch.Tensor, gradient: torch.Tensor | None) -> bool:
        """Return whether the gradient is absent, passed straight through, or for a forward that changes nothing."""
        if gradient is None or not gradient.any():
            return True
        alike = [at for at, weight in zip(self._places, self._weights, strict=True) if weight.shape == tensor.shape]
        outputs, weights = self._call({}), dict(zip(self._places, self._weights, strict=True))
        return any(
            bool(((gradient == weights[at]) | (gradient == 0)).all() or (outputs[at] == tensor).all()) for at in alike
        )

    def _ignores_an_output(self) -> bool:
        def without(ignored: int) -> dict[Label, torch.Tensor | None]:
            numbers = itertools.count()
            return self._backward(lambda weight: weight * (next(numbers) != ignored))

        tolerance = Tolerance.estimated(self._inputs.values())
        places = range(len(self._places)) if len(self._places) > 1 else ()
        return any(not first_difference(self._gradients, without(place), tolerance) for place in places)

    def _unchecked(self, reason: str) -> Unchecked:
        return Unchecked(f"the backward of `{self._name}`", reason)
