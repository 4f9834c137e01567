"""Runs adapted code as an op, and checks each call against the plan that its graph was built for."""

import functools
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from .._torch.adapting import ops, runtime
from .._torch.adapting.ops import Tensors
from .._torch.adapting.templates import reader
from .._torch.gpu import is_capturing
from .._torch.wrapping.trace import Place
from ..model.errors import CannotAdapt
from ..model.report import Adapted, Mechanism, Obstacle
from ..values.tensors import same_bytes
from .callee import Callee
from .sizes import Formula

Gradients = Sequence[torch.Tensor | None]


@dataclass(frozen=True)
class Output:
    """What a graph assumes of a tensor that an op returns. The tensor is dense."""

    sizes: tuple[Formula | None, ...]
    order: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_differentiable: bool = False

    @classmethod
    def like(
        cls, tensor: torch.Tensor, sizes: Sequence[Formula | None] | None = None, *, is_differentiable: bool = False
    ) -> "Output":
        sizes = [Formula("constant", size) for size in tensor.shape] if sizes is None else sizes
        by_stride = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))
        order = range(tensor.dim()) if tensor.is_contiguous() or 0 in tensor.stride() else by_stride
        return cls(tuple(sizes), tuple(order), tensor.dtype, tensor.device, is_differentiable)

    @functools.cached_property
    def static_shape(self) -> torch.Size | None:
        is_static = all(size and not size.operands for size in self.sizes)
        return torch.Size(size.constant for size in self.sizes if size) if is_static else None

    def empty(self, shape: Sequence[Any]) -> torch.Tensor:
        return torch.empty_permuted(shape, self.order, dtype=self.dtype, device=self.device)

    def handed_over(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor if it has this layout and is the only user of its memory, and otherwise a copy."""
        is_dense = tensor.is_contiguous() if self._is_contiguous else tensor.permute(self.order).is_contiguous()
        if is_dense and tensor.dtype == self.dtype and not tensor.storage_offset() and runtime.is_sole_owner(tensor):
            return tensor
        return self.empty(tensor.shape).copy_(tensor)

    @functools.cached_property
    def _is_contiguous(self) -> bool:
        return self.order == tuple(range(len(self.order)))


@dataclass(frozen=True)
class Plan:
    """Holds the contract that a graph is built for. The op returns `outputs`, `written`, and then what it saves."""

    result: Any
    """The template of what the code returns."""
    sources: tuple[int | None, ...]
    """For each tensor in the result, the written argument that it is, or `None` for the next of `outputs`."""
    outputs: tuple[Output, ...]
    inputs: tuple[Output, ...]
    """The layout of each argument's gradient or new value. `is_differentiable` says whether it gets a gradient."""
    written: tuple[int, ...]
    tracked: tuple[int, ...]
    """The written arguments whose write autograd records."""
    is_random: bool
    obstacle: Obstacle | None
    """Why a CUDA graph cannot capture the forward."""
    aliased: tuple[int, ...]
    """These arguments and results, counted in that order, share memory uncompiled. An op's results cannot."""


class Kernel:
    """The op for code that autograd does not record. Its subclasses add a backward."""

    mechanism = Mechanism.NO_GRADIENT
    backward_obstacle: Obstacle | None = None
    saved: tuple[Output, ...] = ()
    """What the op returns only for its backward."""
    key = ""
    globals_written: Collection[Place] = ()

    def __init__(self, callee: Callee, plan: Plan) -> None:
        self.callee, self.plan, self.obstacle = callee, plan, plan.obstacle
        self._read_result, self._returns_arguments = reader(plan.result), any(at is not None for at in plan.sources)
        self._differentiable = [at for at, layout in enumerate(plan.inputs) if layout.is_differentiable]
        self._is_static = all(output.static_shape is not None for output in plan.outputs)

    @property
    def description(self) -> str:
        return repr((self.mechanism, self.plan, self.saved, self.obstacle, self.backward_obstacle, self.callee.wants))

    @property
    def summary(self) -> Adapted:
        return Adapted(self.callee.name, self.mechanism, self.obstacle or self.backward_obstacle)

    def refuse(self, reason: str) -> NoReturn:
        raise CannotAdapt(self.callee.name, reason)

    def forward(self, tensors: Tensors, integers: list[int], memo: torch.Tensor | None) -> Tensors:
        if runtime.is_in_forward_mode():
            self.refuse("an op cannot carry forward-mode gradients")
        if self.obstacle and is_capturing():
            self.refuse(f"a CUDA graph cannot capture it ({self.obstacle.value}). Choose a mode without CUDA graphs")
        if memo is None:
            return self._forward(tensors, integers)
        remembered = vars(memo.untyped_storage())
        if "outputs" not in remembered:
            remembered["outputs"] = self._forward(tensors, integers)
        return list(map(_copy_with_state, remembered["outputs"]))

    def _forward(self, tensors: Tensors, integers: list[int]) -> Tensors:
        own = self._own(tensors, keeps_them=False)
        with torch.set_grad_enabled(self.callee.modes.grad):
            attached = self.callee.attached(own, tensors)
            results = self._checked(
                self.callee.call(attached, integers, self.callee.entry), attached, tensors, integers
            )
        self._require_unwritten(tensors, own)
        results = [*(result.data for result in results), *(own[index] for index in self.plan.written)]
        del own, attached
        return self._handed_over(results)

    def _own(self, tensors: Tensors, *, keeps_them: bool) -> Tensors:
        """Return the tensors for the code to run on. It gets a copy of each that it writes, or might keep.

        Compiled code reuses the memory of what it computes. On the CPU a copy also shows an unforeseen write cheaply.
        """
        if not (copied := self._copied[keeps_them]):
            return tensors
        return [runtime.copy_of(tensor) if index in copied else tensor for index, tensor in enumerate(tensors)]

    @functools.cached_property
    def _copied(self) -> dict[bool, set[int]]:
        computed = {at for at, is_input in enumerate(self.callee.inputs) if not is_input}
        on_cpu = {at for at in computed if self.plan.inputs[at].device.type == "cpu"}
        return {True: {*self.plan.written, *computed}, False: {*self.plan.written, *on_cpu}}

    def _require_unwritten(self, tensors: Tensors, own: Tensors) -> None:
        if own is tensors:
            return
        for index, (tensor, copy) in enumerate(zip(tensors, own, strict=True)):
            if copy is not tensor and index not in self.plan.written and not same_bytes(tensor, copy):
                self.refuse(f"it wrote to its tensor argument {index}, which it left alone when it was compiled")

    def _checked(self, result: object, attached: Tensors, tensors: Tensors, integers: list[int]) -> Tensors:
        """Return the new tensors in the result, after checking that they are what the graph expects."""
        plan, returned = self.plan, Tensors()
        if not self._read_result(result, returned):
            self.refuse("its result has another structure, or other Python values, than when it was compiled")
        results = returned
        if self._returns_arguments:
            pairs = list(zip(returned, plan.sources, strict=True))
            if any(index is not None and tensor is not attached[index] for tensor, index in pairs):
                self.refuse("it returned a new tensor, and returned its argument when it was compiled")
            results = [tensor for tensor, index in pairs if index is None]
        sizes = () if self._is_static else sizes_of(tensors, integers)
        for tensor, output in zip(results, plan.outputs, strict=True):
            self._require_like(tensor, output, sizes)
            if tensor.requires_grad and not output.is_differentiable and torch.is_grad_enabled():
                self.refuse("a result needs a gradient, and needed none when it was compiled")
        # A tensor around foreign memory may point into a copy of an argument, which it does not keep alive.
        return [
            tensor.clone() if tensor.is_cpu and runtime.has_external_storage(tensor) else tensor for tensor in results
        ]

    def _require_like(self, tensor: torch.Tensor, output: Output, sizes: Sequence[int] = ()) -> None:
        shape = output.static_shape
        if shape is None:
            pairs = zip(output.sizes, [*tensor.shape, *output.sizes], strict=False)
            shape = torch.Size(formula(sizes) if formula else real or 0 for formula, real in pairs)
        if tensor.shape != shape or tensor.dtype != output.dtype or tensor.device != output.device:
            found, expected = f"{tensor.dtype}{list(tensor.shape)}", f"{output.dtype}{list(shape)}"
            self.refuse(f"it gave {found} on {tensor.device}, and the graph expects {expected} on {output.device}")

    @functools.cached_property
    def _layouts(self) -> list[Output]:
        return [*self.plan.outputs, *(self.plan.inputs[index] for index in self.plan.written), *self.saved]

    def _handed_over(self, tensors: Tensors) -> Tensors:
        """Return what the op returns. The list is emptied as it goes, since it counts as a user of the memory."""
        return [layout.handed_over(tensors.pop(0).data) for layout in self._layouts[: len(tensors)]]

    def fake_forward(self, tensors: Tensors, integers: list[int]) -> Tensors:
        sizes = sizes_of(tensors, integers)

        def new_size() -> torch.SymInt:
            return torch.library.get_ctx().new_dynamic_size()

        def fake(output: Output) -> torch.Tensor:
            return output.empty([formula(sizes) if formula else new_size() for formula in output.sizes])

        written = (self.plan.inputs[index].empty(tensors[index].shape) for index in self.plan.written)
        return [*map(fake, self.plan.outputs), *written, *map(fake, self.saved)]

    def set_up(self, ctx: Any, tensors: Tensors, outputs: Tensors) -> None:
        """Prepare the op's own autograd node."""
        plan = self.plan
        flows = [*(output.is_differentiable for output in plan.outputs), *(at in plan.tracked for at in plan.written)]
        ctx.mark_non_differentiable(*(tensor for at, tensor in enumerate(outputs) if at >= len(flows) or not flows[at]))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*self.to_save(tensors, outputs))
        ctx.sizes = [
            size for at, tensor in enumerate(tensors) if plan.inputs[at].is_differentiable for size in tensor.shape
        ]

    def to_save(self, tensors: Tensors, outputs: Tensors) -> Tensors:
        return outputs[len(outputs) - len(self.saved) :]

    def gradients(self, ctx: Any, gradients: Gradients) -> list[torch.Tensor | None]:
        """Call the backward op, from the op's own autograd node."""
        self._refuse_double_backward()
        incoming = list(gradients[: len(self.plan.outputs) + len(self.plan.written)])
        found = iter(ops.BACKWARD[not self.backward_obstacle](list(ctx.saved_tensors), incoming, ctx.sizes, self.key))
        return [next(found) if layout.is_differentiable else None for layout in self.plan.inputs]

    def _refuse_double_backward(self) -> None:
        if torch.is_grad_enabled():
            self.refuse("an op cannot carry a double backward, which `create_graph=True` asks for")

    @functools.cached_property
    def _gradient_layouts(self) -> list[tuple[int, Output, slice]]:
        """For each argument that gets a gradient, its number, its layout, and where the backward op has its sizes."""
        layouts = [self.plan.inputs[at] for at in self._differentiable]
        ends = itertools.pairwise(itertools.accumulate((len(layout.order) for layout in layouts), initial=0))
        return list(zip(self._differentiable, layouts, itertools.starmap(slice, ends), strict=True))

    def fake_backward(self, sizes: list[int]) -> Tensors:
        return [layout.empty(sizes[part]) for _, layout, part in self._gradient_layouts]

    def backward(self, saved: Tensors, gradients: Gradients, sizes: list[int]) -> Tensors:
        self._refuse_double_backward()
        found, results = self.input_gradients(saved, gradients), []
        for at, layout, part in self._gradient_layouts:
            shape = tuple(sizes[part])
            gradient, found[at] = _dense(found[at], shape), None
            results.append(layout.empty(shape).zero_() if gradient is None else layout.handed_over(gradient))
        for gradient in found:
            if gradient is not None:
                self.refuse("its backward gave a gradient that was `None` when it was compiled")
        return results

    def input_gradients(self, saved: Tensors, gradients: Gradients) -> list[torch.Tensor | None]:
        """Return the gradient of each tensor argument."""
        return [None] * len(self.plan.inputs)


class GraphKeeper(Kernel):
    """Runs the code with autograd on. A token that the compiled graph saves owns the inner graph, whatever is in it."""

    mechanism, backward_obstacle = Mechanism.KEPT_GRAPH, Obstacle.PYTHON_STATE
    saved = (Output((Formula("constant", 1),), (0,), torch.uint8, torch.device("cpu")),)

    def __init__(self, callee: Callee, plan: Plan, obstacle: Obstacle) -> None:
        super().__init__(callee, plan)
        self.obstacle = obstacle

    def _forward(self, tensors: Tensors, integers: list[int]) -> Tensors:
        own, token = self._own(tensors, keeps_them=True), ops.new_token()
        with runtime.with_autograd(), torch.enable_grad():
            attached = self.callee.attached(own, tensors)
            inputs = [runtime.edge_to_input(tensor) for tensor in attached]
            results = self._checked(
                self.callee.call(attached, integers, self.callee.entry), attached, tensors, integers
            )
            results += [attached[index] for index in self.plan.written]
            if not self.callee.is_autograd_function:  # a parameter that it reaches by itself may have been unfrozen
                self.callee.require_no_other_leaves(results, attached)
            outputs = [runtime.edge_to(tensor) if tensor.requires_grad else None for tensor in results]
        self._require_unwritten(tensors, own)
        # The state is on the storage, since the tensor object is replaced on its way to the backward graph. The code
        # may have kept a bare address, so the arguments stay alive too.
        token.untyped_storage().inner_graph = inputs, outputs, own
        results = [result.data for result in results]
        return [*self._handed_over(results), token]

    def input_gradients(self, saved: Tensors, gradients: Gradients) -> list[torch.Tensor | None]:
        state = vars(saved[0].untyped_storage())
        if "inner_graph" not in state:
            self.refuse("its autograd graph is gone. The backward ran twice, or a hook moved the saved tensors")
        inputs, outputs, _ = state["inner_graph"] if (retain := runtime.keeps_graph()) else state.pop("inner_graph")
        return gradients_through(inputs, outputs, gradients, retain_graph=retain)


def gradients_through(
    inputs: Sequence[Any], outputs: Sequence[Any], gradients: Gradients, *, retain_graph: bool = False
) -> list[torch.Tensor | None]:
    """Return the gradient for each input edge. A backward may write to what it gets, so it gets copies."""
    pairs = [
        (edge, gradient.clone())
        for edge, gradient in zip(outputs, gradients, strict=True)
        if edge and gradient is not None
    ]
    if not pairs:
        return [None] * len(inputs)
    edges, incoming = zip(*pairs, strict=True)
    with runtime.with_autograd(), runtime.without_hooks(wanted := list(filter(None, inputs))):
        found = iter(torch.autograd.grad(edges, wanted, incoming, retain_graph, allow_unused=True))
    return [next(found) if edge else None for edge in inputs]


def sizes_of(tensors: Sequence[torch.Tensor], integers: Sequence[Any]) -> list[Any]:
    return [*(size for tensor in tensors for size in tensor.shape), *integers]


def _dense(gradient: torch.Tensor | None, shape: tuple[int, ...]) -> torch.Tensor | None:
    """Return the gradient as autograd would accumulate it, in a tensor object that nothing else refers to."""
    if gradient is None:
        return None
    gradient = gradient.to_dense() if gradient.is_sparse else gradient
    return (gradient if gradient.shape == shape else gradient.sum_to_size(shape)).data


def _copy_with_state(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.clone()
    vars(copy.untyped_storage()).update(vars(tensor.untyped_storage()))
    return copy
