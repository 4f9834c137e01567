"""Runs the forward and the backward of an `autograd.Function` as two ops, with all saved tensors in the graph.

No Python state passes from one op to the other, so a CUDA graph can replay both.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._torch.adapting.ops import Tensors
from .._torch.adapting.templates import Nested, Slot, filler, reader, template_of
from ..kernels.passes import Context, run_forward
from ..model.report import Mechanism, Obstacle
from ..values.tensors import extent_of
from .callee import Callee
from .kernel import Gradients, Kernel, Output, Plan

_ONLY_FOR_THE_FORWARD = ("dirty_tensors", "non_differentiable", "saved_for_forward")


class View(NamedTuple):
    """Says where a tensor on `ctx` lies. `base` counts through the op's arguments and then its outputs."""

    base: int
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int = 0

    def is_all_of(self, base: torch.Tensor) -> bool:
        return not self.offset and (self.shape, self.strides) == (base.shape, base.stride())

    def is_at(self, tensor: torch.Tensor, base: torch.Tensor) -> bool:
        if tensor is base and not self.offset:
            return bool(tensor.shape == self.shape)
        return bool(tensor.shape == self.shape and tensor.data_ptr() - base.data_ptr() == self.offset * tensor.itemsize)

    def of(self, base: torch.Tensor) -> torch.Tensor:
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


class SplitFunction(Kernel):
    mechanism = Mechanism.SPLIT

    def __init__(self, callee: Callee, plan: Plan, tensors: Tensors) -> None:
        """Run the forward once, to learn what it leaves on `ctx`."""
        super().__init__(callee, plan)
        own = self._own(tensors, keeps_them=False)
        (results, attributes), kept = self._run(own, tensors), Tensors()
        state = template_of(attributes, kept)
        self._read_state, self._fill_state = reader(state), filler(state)
        bases = [*own, *results, *(own[index] for index in plan.written)]
        usable = [at for at in range(len(bases)) if at not in plan.written and (at < len(own) or _is_dense(bases[at]))]
        self._views, self._new = list[View](), list[int]()
        for number, tensor in enumerate(kept):
            view = next(filter(None, (_view_in(tensor, bases[at], at) for at in usable)), None)
            if view is None:
                self.saved += (Output.like(tensor),)
                self._new.append(number)
                view = View(len(bases), tensor.shape, tuple(self.saved[-1].empty(tensor.shape).stride()))
                usable += [len(bases)] * _is_dense(tensor)
                bases.append(tensor)
            self._views.append(view)
        self._bases = sorted({view.base for view in self._views})
        self._unpacking = [
            (self._bases.index(view.base), view, view.is_all_of(bases[view.base])) for view in self._views
        ]
        self.backward_writes: frozenset[int] = frozenset()
        """Which of the saved tensors, followed by the incoming gradients, the backward writes to."""

    @property
    def description(self) -> str:
        return repr((super().description, self._bases))

    def with_backward(self, writes: Sequence[int], obstacle: Obstacle | None) -> "SplitFunction":
        self.backward_writes, self.backward_obstacle = frozenset(writes), obstacle
        return self

    @functools.cached_property
    def _arguments(self) -> tuple[Any, ...]:
        positional: Nested = self.callee.template.items[0]
        return positional.items

    @functools.cached_property
    def _needs_input_grad(self) -> tuple[bool, ...]:
        return tuple(type(slot) is Slot and self.callee.wants[slot.index] for slot in self._arguments)

    def _run(self, own: Tensors, tensors: Tensors) -> tuple[Tensors, dict[str, Any]]:
        """Return the new results, and what is on `ctx`."""
        if torch.is_grad_enabled():  # compiled code has it off already, and entering the context takes time
            with torch.no_grad():
                return self._run(own, tensors)
        function, attached = self.callee.function, self.callee.attached(own, tensors)
        ctx = Context()
        attributes: dict[str, Any] = ctx.__dict__
        attributes["needs_input_grad"] = self._needs_input_grad
        result = self.callee.call(attached, (), lambda *args: run_forward(function, ctx, args))
        for name in _ONLY_FOR_THE_FORWARD:
            attributes.pop(name, None)
        return self._checked(result, attached, tensors, []), attributes

    def _forward(self, tensors: Tensors, integers: list[int]) -> Tensors:
        own, kept = self._own(tensors, keeps_them=False), Tensors()
        outputs, attributes = self._run(own, tensors)
        self._require_unwritten(tensors, own)
        if not self._read_state(attributes, kept):
            self.refuse("it left other Python values on `ctx` than when it was compiled")
        outputs += [own[index] for index in self.plan.written] + [kept[number] for number in self._new]
        self._require_same_views(own + outputs, kept)
        del own, kept, attributes
        return self._handed_over(outputs)

    def _require_same_views(self, bases: Tensors, kept: Tensors) -> None:
        for number, (view, tensor) in enumerate(zip(self._views, kept, strict=True)):
            if number in self._new:
                self._require_like(tensor, self.saved[self._new.index(number)])
            elif not view.is_at(tensor, bases[view.base]):
                self.refuse("it saved other tensors than when it was compiled")

    def to_save(self, tensors: Tensors, outputs: Tensors) -> Tensors:
        bases = [*tensors, *outputs]
        return [bases[at] for at in self._bases]

    def input_gradients(self, saved: Tensors, gradients: Gradients) -> list[torch.Tensor | None]:
        given: list[Any] = [*saved, *gradients]
        for at in self.backward_writes:
            given[at] = None if given[at] is None else given[at].clone()
        ctx, gradients = Context(), given[len(saved) :]
        kept = [given[at] if is_whole else view.of(given[at]) for at, view, is_whole in self._unpacking]
        ctx.__dict__ = self._fill_state(kept, ())
        incoming = [None if place is None else self._incoming(place, gradients, ctx) for place in self._places]
        result = self.callee.function.backward(ctx, *incoming)
        found: list[torch.Tensor | None] = [None] * len(self.plan.inputs)
        for slot, gradient in zip(self._arguments, result if isinstance(result, tuple) else (result,), strict=False):
            if gradient is not None and type(slot) is Slot and self.callee.wants[slot.index]:
                found[slot.index] = gradient if found[slot.index] is None else found[slot.index] + gradient
        return found

    @functools.cached_property
    def _places(self) -> list[int | None]:
        """For each value that the Function returns, its place among the op's outputs, if it is a tensor."""
        plan = self.plan
        values = (
            plan.result.items if type(plan.result) is Nested and issubclass(plan.result.kind, tuple) else (plan.result,)
        )

        def place(slot: Slot) -> int:
            source = plan.sources[slot.index]
            return (
                plan.sources[: slot.index].count(None)
                if source is None
                else len(plan.outputs) + plan.written.index(source)
            )

        return [place(value) if type(value) is Slot else None for value in values]

    def _incoming(self, place: int, gradients: Gradients, ctx: Context) -> torch.Tensor | None:
        if gradients[place] is not None or not ctx.materialize_grads:
            return gradients[place]
        layout = self._layouts[place]
        assert layout.static_shape is not None
        return layout.empty(layout.static_shape).zero_()


def _is_dense(tensor: torch.Tensor) -> bool:
    return bool(tensor.permute(Output.like(tensor).order).is_contiguous())


def _view_in(tensor: torch.Tensor, base: torch.Tensor, at: int) -> View | None:
    """Return where the tensor lies in the base, if all of its elements are the base's."""
    if tensor.untyped_storage() is not base.untyped_storage() or tensor.dtype != base.dtype or not tensor.numel():
        return None
    view = View(at, tensor.shape, tuple(tensor.stride()), tensor.storage_offset() - base.storage_offset())
    is_inside = _is_dense(base) and view.offset >= 0 and view.offset + extent_of(tensor) <= base.numel()
    return view if is_inside or view == View(at, base.shape, tuple(base.stride())) else None
