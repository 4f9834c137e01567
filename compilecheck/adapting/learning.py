"""Learns the contract of adapted code from trial calls while its caller is compiled, and chooses how to run it."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .._torch.adapting import replay, runtime
from .._torch.adapting.calls import TracedCall
from .._torch.adapting.templates import Kind, Slot, leaves_of, template_of
from .._torch.dispatch import Arguments
from .._torch.wrapping.trace import Place
from ..kernels import randomness
from ..kernels.call import KernelCall
from ..kernels.layouts import LARGEST_VARIED, resized
from ..kernels.memory import ZEROS, Allocations, may_be_index
from ..model.errors import CannotAdapt
from ..model.kernels import Contract, Label
from ..model.log import log_error, may_raise
from ..model.report import Obstacle
from ..values.compare import first_difference
from ..values.copying import copied
from ..values.tensors import is_plain, same_bytes
from ..values.tolerance import Tolerance
from ..values.walk import leaves
from .callee import Callee, is_constant
from .kernel import GraphKeeper, Kernel, Output, Plan, gradients_through, sizes_of
from .program_state import ProgramState
from .sizes import Observation, SizeGuards, fit, larger_sizes
from .split import SplitFunction
from .trial_values import with_other_values

_MOST_OBSERVATIONS = 64
_observations: dict[Hashable, dict[Observation, None]] = defaultdict(dict)
"""The sizes of earlier compiles. They are all that there is to go by for code that cannot be tried on other sizes."""


@dataclass
class _Trial:
    """What one call did, beyond the contract that any kernel has."""

    contract: Contract = field(default_factory=Contract)
    sizes: tuple[int, ...] = ()
    template: Any = None
    returned: list[torch.Tensor] = field(default_factory=list)
    arguments: list[torch.Tensor] = field(default_factory=list)
    edges: list[Any] = field(default_factory=list)
    tracked: set[int] = field(default_factory=set)
    waits: list[object] = field(default_factory=list)
    is_random_on_host: bool = False
    aliases: set[tuple[int, int]] = field(default_factory=set)
    """Holds pairs that share memory. The numbers count through the arguments and then what is returned."""

    @property
    def written(self) -> set[int]:
        in_place = {at for at, tensor in enumerate(self.arguments) if runtime.was_written_in_place(tensor)}
        return in_place | self.tracked | {int(label.path) for label in self.contract.written}

    @property
    def structure(self) -> object:
        return self.template, [(tensor.dim(), tensor.dtype, tensor.device) for tensor in self.returned]


@dataclass(frozen=True)
class AdaptedCall(KernelCall):
    """A call of adapted code, with autograd on. Its tensors go by their numbers."""

    integers: Sequence[int] = ()
    originals: Sequence[torch.Tensor] = ()
    """These have the attributes that the code may read from its tensors."""
    trials: list[_Trial] = field(default_factory=list)

    @property
    def name(self) -> str:
        return str(self.kernel.name)

    @property
    def declared(self) -> list[Label]:
        return []

    def launch(self, allocations: Allocations, arguments: Arguments) -> Any:
        """No dispatch mode is active, since the code may fill its caches now, and keep them for the real calls."""
        callee, trial, before = self.kernel, _Trial(), randomness.host_fingerprint()

        def call(*args: Any, **kwargs: Any) -> Any:
            given = [id(leaf) for _, leaf in leaves((args, kwargs))]
            result = callee.entry(*args, **kwargs)
            if given != [id(leaf) for _, leaf in leaves((args, kwargs))]:
                raise CannotAdapt(callee.name, "it changes a list or a dict among its arguments")
            trial.aliases = _aliases(trial.arguments, result)
            return result

        with runtime.with_autograd(), torch.set_grad_enabled(callee.modes.grad), runtime.recording_syncs(trial.waits):
            trial.arguments = callee.attached(list(arguments.values()), self.originals)
            trial.edges = [runtime.edge_to_input(tensor) for tensor in trial.arguments]
            trial.template = template_of(callee.call(trial.arguments, self.integers, call), trial.returned)
        nodes = [edge and edge.node for edge in trial.edges]
        trial.tracked = {at for at, tensor in enumerate(trial.arguments) if tensor.grad_fn is not nodes[at]}
        if any(new.data_ptr() != old.data_ptr() for new, old in zip(trial.arguments, arguments.values(), strict=True)):
            raise CannotAdapt(callee.name, "it assigns an argument's `data`, which compiled code would not see")
        if any(map(runtime.has_hooks, trial.arguments)):
            raise CannotAdapt(callee.name, "it registers a hook on an argument, which would miss other uses of that")
        trial.sizes = tuple(sizes_of(list(arguments.values()), self.integers))
        trial.is_random_on_host = randomness.host_fingerprint() != before
        self.trials[:] = [trial]
        return trial.returned

    def tried(self) -> _Trial:
        contract = self.contract(self.run(ZEROS))
        return dataclasses.replace(self.trials.pop(), contract=contract)


def _aliases(arguments: Sequence[torch.Tensor], result: object) -> set[tuple[int, int]]:
    """Return each result that lies in an argument or an earlier result. It goes by address, as NumPy's views do."""

    def span(value: Any) -> range:
        if not isinstance(value, torch.Tensor):
            return range(value.ctypes.data, value.ctypes.data + value.nbytes)
        storage = value.untyped_storage() if is_plain(value) else None
        return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) if storage else range(0)

    returned = (
        leaf for _, leaf in leaves(result) if isinstance(leaf, torch.Tensor) or type(leaf).__name__ == "ndarray"
    )
    spans = list(map(span, (*arguments, *returned)))
    pairs = ((first, second) for second in range(len(arguments), len(spans)) for first in range(second))
    return {
        (first, second)
        for first, second in pairs
        if max(spans[first].start, spans[second].start) < min(spans[first].stop, spans[second].stop)
    }


def learn(traced: TracedCall, callee: Callee) -> tuple[Kernel, SizeGuards]:
    """Return the kernel for a call, and the guards that its sizes need."""
    tensors, integers = traced.real_arguments()
    tensors = list(map(_twin, tensors, callee.wants))
    arguments = {str(at): tensor.detach() for at, tensor in enumerate(tensors)}
    with ProgramState(callee) as state:
        call = AdaptedCall(callee, arguments, integers=integers, originals=tensors)
        kernel, guards, written = _learn(traced, call, state)
        kernel.globals_written = written
        state.require_unchanged()
    return kernel, guards


def _twin(tensor: torch.Tensor, wants: bool) -> torch.Tensor:
    """Return a tensor on the same memory, with copies of the tensors that are attached to it."""
    twin = runtime.marked_like(tensor, tensor.detach().requires_grad_(wants))
    vars(twin).update(copied(vars(twin)))
    twin.grad = copied(twin.grad)
    return twin


def _learn(traced: TracedCall, call: AdaptedCall, state: ProgramState) -> tuple[Kernel, SizeGuards, set[Place]]:
    callee, tensors = call.kernel, list(call.originals)
    example, is_random = _example(call, state)
    sizes = sizes_of(traced.fakes, traced.integers)

    written, returns_argument = example.written, _arguments_returned(example)
    observed, is_differentiable = [_observed(example)], [bool(tensor.grad_fn) for tensor in example.returned]
    for trial in _trials(with_other_values(call)):
        if trial.structure != example.structure:
            raise CannotAdapt(callee.name, "the Python values or the structure of its result depend on tensors' values")
        written |= trial.written
        example.aliases |= trial.aliases
        returns_argument = [
            at if at == other else None for at, other in zip(returns_argument, _arguments_returned(trial), strict=True)
        ]
        is_differentiable = [
            flows or bool(tensor.grad_fn) for flows, tensor in zip(is_differentiable, trial.returned, strict=True)
        ]
        observed.append(_observed(trial))
    globals_written = state.globals_written()  # now, since other sizes fill any cache
    has_sizes = any(tensor.dim() for tensor in example.returned) or not all(
        type(leaf) is Slot for leaf in leaves_of(example.template)
    )
    for trial in _trials(_with_other_sizes(call, sizes) if has_sizes else ()):
        observed += [_observed(trial)] * (trial.structure == example.structure)
    history = _observations[callee.function, repr(callee.template), repr(example.structure), len(sizes)]
    is_comparable = [at for at, size in enumerate(sizes) if not replay.is_symbolic(size)]
    earlier = [
        row
        for row in history
        if row.sizes != example.sizes and all(row.sizes[at] == example.sizes[at] for at in is_comparable)
    ]
    if len(history) < _MOST_OBSERVATIONS:
        history[observed[0]] = None
    formulas, guards = fit(sizes, [*observed, *earlier])
    if any(type(leaf) in (int, float) for leaf in leaves_of(example.template)):  # the number may be a size
        guards.fixed = [at for at, size in enumerate(sizes) if not replay.depends_on_values(size)]

    sources = tuple(at if at in written else None for at in returns_argument)
    outputs = [
        Output.like(tensor, formulas[at], is_differentiable=is_differentiable[at])
        for at, tensor in enumerate(example.returned)
        if sources[at] is None
    ]
    if not outputs and not written:
        raise CannotAdapt(callee.name, "it returns no tensor and writes to none, so the compiler would drop the call")
    results = [
        *(tensor for at, tensor in enumerate(example.returned) if sources[at] is None),
        *(example.arguments[at] for at in sorted(written)),
    ]
    incoming, gradients = _gradients(callee, example, results)
    inputs = [
        Output.like(
            tensor if gradient is None or at in written or gradient.is_sparse else gradient,
            is_differentiable=gradient is not None,
        )
        for at, (tensor, gradient) in enumerate(zip(tensors, gradients, strict=True))
    ]
    inputs = [
        dataclasses.replace(layout, sizes=layout.sizes if not any(map(replay.is_symbolic, sizes)) else ())
        for layout in inputs
    ]
    plan = Plan(
        example.template, sources, tuple(outputs), tuple(inputs), tuple(sorted(written)),
        tuple(sorted(example.tracked)), is_random, _obstacle(example, outputs),
        tuple(sorted({at for pair in example.aliases if sources[pair[1] - len(tensors)] is None for at in pair})),
    )  # fmt: skip
    if not any(output.is_differentiable for output in outputs) and not example.tracked:
        kernel = GraphKeeper(callee, plan, Obstacle.PYTHON_STATE) if callee.records else Kernel(callee, plan)
        return kernel, guards, globals_written
    obstacle = plan.obstacle or _obstacle_to_splitting(traced, callee, sizes, is_random)
    split = None if obstacle else _split(callee, plan, tensors, results, incoming, gradients)
    return split or GraphKeeper(callee, plan, obstacle or Obstacle.PYTHON_STATE), guards, globals_written


def _example(call: AdaptedCall, state: ProgramState) -> tuple[_Trial, bool]:
    """Return a trial on the real arguments once all that is lazy has been set up, and whether the code is random."""
    callee: Callee = call.kernel
    try:
        first = call.tried()
        cold, written_when_cold = [tensor.detach() for tensor in first.returned], first.written
        del first
        state.keep_what_is_set_up()
        example = call.tried()
    except CannotAdapt:
        raise
    except Exception as error:  # adapted code may raise anything
        raise CannotAdapt(callee.name, f"a trial call raised {error!r}") from error
    state.require_unchanged()
    if written_when_cold - example.written:
        raise CannotAdapt(callee.name, "only its first call writes to a tensor. Call it once before you compile")
    if odd := [leaf for leaf in leaves_of(example.template) if type(leaf) is not Slot and not is_constant(leaf)]:
        raise CannotAdapt(callee.name, f"it returns a `{type(odd[0]).__name__}`, which an op cannot")
    if not all(map(is_plain, example.returned)):
        raise CannotAdapt(callee.name, "it returns a sparse, nested or subclassed tensor")
    callee.require_no_other_leaves([*example.returned, *example.arguments], ())
    differs = first_difference(dict(enumerate(cold)), dict(enumerate(example.returned)), call.tolerance)
    example.is_random_on_host |= differs is not None  # torch's generators were put back in between
    return example, example.contract.draws_random_numbers or example.is_random_on_host


def _trials(calls: Any) -> Iterator[_Trial]:
    for call in calls:
        try:
            yield call.tried()
        except CannotAdapt:
            raise
        except Exception as error:  # the code refuses these arguments
            log_error(f"A variation of {call.name}", error)


def _with_other_sizes(call: AdaptedCall, sizes: Sequence[replay.Size]) -> Iterator[KernelCall]:
    """Yield calls with larger symbolic sizes. With indices among the arguments, such a call could corrupt memory."""
    tensors = list(call.arguments.values())
    if any(map(may_be_index, tensors)):
        return
    for changed in replay.with_other_symbols(sizes, sizes_of(tensors, call.integers), larger_sizes):
        remaining = iter(changed)
        shapes = [torch.Size(next(remaining) for _ in tensor.shape) for tensor in tensors]
        size = sum(shape.numel() * tensor.itemsize for shape, tensor in zip(shapes, tensors, strict=True))
        if size <= max(4 * LARGEST_VARIED, 5 * sum(tensor.nbytes for tensor in tensors)):
            arguments = {str(at): resized(tensor, tuple(shapes[at])) for at, tensor in enumerate(tensors)}
            yield dataclasses.replace(call, arguments=arguments, integers=list(remaining))


def _observed(trial: _Trial) -> Observation:
    return Observation(trial.sizes, tuple(tuple(tensor.shape) for tensor in trial.returned))


def _arguments_returned(trial: _Trial) -> list[int | None]:
    numbers = {id(tensor): at for at, tensor in enumerate(trial.arguments)}
    return [numbers.get(id(tensor)) for tensor in trial.returned]


def _gradients(callee: Callee, trial: _Trial, results: Sequence[torch.Tensor]) -> tuple[list[Any], list[Any]]:
    """Return random gradients for the results, and those that the backward then gives the arguments."""
    with runtime.with_autograd(), torch.enable_grad():
        edges = [runtime.edge_to(tensor) if tensor.grad_fn else None for tensor in results]
    incoming = [torch.randn_like(tensor) if tensor.grad_fn else None for tensor in results]
    # A backward that raises does so again when the program calls it.
    with may_raise(f"The backward of {callee.name}"), randomness.preserved():
        found = gradients_through(trial.edges, edges, incoming)
        return incoming, found
    return incoming, [
        tensor.detach() if wants else None for tensor, wants in zip(trial.arguments, callee.wants, strict=True)
    ]


def _obstacle(example: _Trial, outputs: Sequence[Output]) -> Obstacle | None:
    if not all(map(is_on_gpu, (*example.arguments, *example.returned))):
        return Obstacle.ON_THE_CPU
    if example.waits or any(None in output.sizes for output in outputs):
        return Obstacle.WAITS_FOR_THE_GPU
    return Obstacle.RANDOM_ON_THE_HOST if example.is_random_on_host else None


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cuda)


def _obstacle_to_splitting(
    traced: TracedCall, callee: Callee, sizes: Sequence[replay.Size], is_random: bool
) -> Obstacle | None:
    if not callee.is_autograd_function or traced.kwargs or (is_random and traced.may_be_recomputed):
        return Obstacle.PYTHON_STATE
    if any(type(leaf) is Slot and leaf.kind is Kind.FLOAT for leaf in leaves_of(callee.template)):
        return Obstacle.ON_THE_CPU
    return Obstacle.SYMBOLIC_SIZES if traced.integers or any(map(replay.is_symbolic, sizes)) else None


def _split(
    callee: Callee,
    plan: Plan,
    tensors: list[torch.Tensor],
    results: Sequence[torch.Tensor],
    incoming: list[Any],
    gradients: list[Any],
) -> SplitFunction | None:
    """Return the Function as two ops, if that gives the results and the gradients that autograd gave."""
    waits: list[object] = []
    try:
        with randomness.preserved():
            kernel = SplitFunction(callee, plan, tensors)
        with randomness.preserved():
            outputs = kernel.forward(tensors, [], None)
        given = [*kernel.to_save(tensors, outputs), *incoming]
        found, writes = _split_backward(kernel, given, len(incoming), waits)
        # A backward that clips or rescales writes only for large gradients.
        larger = [None if gradient is None else gradient * 1024 for gradient in incoming]
        writes |= _split_backward(kernel, [*given[: -len(incoming)], *larger], len(incoming), waits)[1]
    except Exception as error:  # it needs more of `ctx` than the stand-in has, or leaves an object of its own there
        log_error(f"{callee.name} as two ops", error)
        return None
    found = [
        None if gradient is None else gradient.sum_to_size(tensor.shape).to(tensor.dtype)
        for gradient, tensor in zip(found, tensors, strict=True)
    ]
    expected, actual = (
        dict(enumerate(values)) for values in ((*results, *gradients), (*outputs[: len(results)], *found))
    )
    if first_difference(expected, actual, Tolerance.estimated(tensors)):
        return None
    buffers = [tensor for at, tensor in enumerate(tensors) if callee.inputs[at] and not callee.wants[at]]
    if any(given[at] is buffer for at in writes for buffer in buffers):
        return None  # the backward keeps state there, and a graph's backward cannot
    return kernel.with_backward(sorted(writes), Obstacle.WAITS_FOR_THE_GPU if waits else None)


def _split_backward(
    kernel: SplitFunction, given: list[Any], incoming: int, waits: list[object]
) -> tuple[list[Any], set[int]]:
    """Run the backward on copies of what it is given. Return its gradients, and which of the copies it writes."""
    copies = [None if tensor is None else runtime.marked_like(tensor, runtime.copy_of(tensor)) for tensor in given]
    with randomness.preserved(), runtime.recording_syncs(waits):  # not around the comparison, which waits for the GPU
        found = kernel.input_gradients(copies[:-incoming], copies[-incoming:])
    return found, {at for at, tensor in enumerate(given) if tensor is not None and not same_bytes(tensor, copies[at])}
