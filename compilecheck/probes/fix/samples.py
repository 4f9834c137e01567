"""Catches the calls of one kernel, and samples its contract on variations of them."""

import builtins
import contextlib
import functools
import inspect
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._torch import dispatch, isolation
from ...kernels.call import FunctionCall, KernelCall, Run, layout_of
from ...kernels.intercept import MOST_PER_TRIAL, MOST_SIGNATURES, OpInterceptor, Signatures
from ...kernels.memory import ONES, ZEROS, Communicates
from ...kernels.variations import ArgumentVariation, ArgumentVariations, tensors_among
from ...model.events import Emit, Unchecked
from ...model.fixing import CAPTURE, DEVICE, Declared, HiddenState, Sample
from ...model.kernels import Label, Part, Varied
from ...model.log import may_raise
from ...values.compare import differences
from ...values.copying import copied, map_tensors
from ...values.snapshots import Snapshot
from ...values.tensors import bits, has_arithmetic, is_plain
from ...values.walk import leaves, tensors_in, walk
from ..target.calls import MOST_CALLS_EXPLORED, Call
from ..target.exercise import describe_op, exercise, summary
from ..target.subject import Subject
from ..target.variations import InputVariations, Variant
from ..trials import Trial, run_trials

_LONGEST_RUN = 0.25
"""Larger inputs are not tried on a kernel that would then take longer than this many seconds."""
_OWN_SECONDS = 0.01
"""A run takes this many seconds apart from the kernel."""
_MOST_IF_SLOW = 2
"""A slow kernel gets only this many variants of the target's inputs."""
_SOURCES = (bool, int, float, str, type(None), torch.dtype)


class Capture:
    """Records the calls of a function to be wrapped, or of the existing `op`. Make it before the copy is imported."""

    def __init__(self, op: str | None) -> None:
        self._op = op
        self._caught: list[KernelCall] | None = None
        self._signatures = Signatures(0)
        self._hidden: dict[str, torch.Tensor] = {}
        self._passes_gradients = False
        self._writes: dict[str, None] = {}
        setattr(builtins, CAPTURE, self._decorate)

    @contextlib.contextmanager
    def catching(self, caught: list[KernelCall], most: int, hidden: dict[str, torch.Tensor]) -> Iterator[None]:
        """Collect calls in `caught`. `hidden` has tensors that the function might write without being given them."""
        self._caught, self._signatures, self._hidden = caught, Signatures(most), hidden
        try:
            with OpInterceptor(self._on_op, guard=True):
                yield
        finally:
            self._caught = None

    def hidden_state(self, example: KernelCall, reads: tuple[str, ...]) -> HiddenState:
        could = isinstance(example, FunctionCall) and _is_differentiable(example)
        return HiddenState(self._passes_gradients, could, tuple(self._writes), reads)

    def _decorate(self, function: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            if not self._keep(FunctionCall(function, bound.arguments)):
                return function(*args, **kwargs)
            given = {dispatch.storage_of(arg) for arg in tensors_among(bound.arguments).values() if is_plain(arg)}
            others = {name: held for name, held in self._hidden.items() if dispatch.storage_of(held) not in given}
            state = Snapshot(walk(others.items()))
            result = function(*args, **kwargs)
            self._writes |= dict.fromkeys(state.written())
            self._passes_gradients |= any(tensor.grad_fn for tensor in tensors_in(result).values())
            return result

        return call

    def _on_op(self, call: KernelCall) -> None:
        if self._op in (call.name, call.name.partition(".")[0]):
            self._keep(call)

    def _keep(self, call: KernelCall) -> bool:
        if self._caught is None or not self._signatures.admits("", call.arguments):
            return False
        with dispatch.unobserved():
            arguments = copied(map_tensors(torch.Tensor.detach, dict(call.arguments)))
        self._caught.append(call.varied(arguments, call.variation))
        return True


def _can_be_shifted(tensor: torch.Tensor) -> bool:
    return has_arithmetic(tensor) and tensor.is_contiguous() and not tensor.is_inference()


def _is_differentiable(example: KernelCall) -> bool:
    def tracked(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().requires_grad_(tensor.is_floating_point()).clone()

    with may_raise(f"{example.name} on tensors that need gradients"), torch.enable_grad():
        arguments = map_tensors(tracked, dict(example.arguments))
        given = {tensor.grad_fn for tensor in tensors_in(arguments).values()}
        results = tensors_in(example.kernel(**arguments)).values()
        return any(tensor.grad_fn and tensor.grad_fn not in given for tensor in results)
    return False


def sample_kernel(subject: Subject, capture: Capture, first: int, emit: Emit) -> None:
    with isolation.uncompiled():
        try:
            run_trials(_Sampler(subject, capture, emit).trials(reports_examples=not first), first, emit)
        except Communicates:
            emit(Unchecked("its contract", "it communicates with other ranks"))


class _Sampler:
    def __init__(self, subject: Subject, capture: Capture, emit: Emit) -> None:
        self._subject, self._capture, self._emit = subject, capture, emit

    def trials(self, reports_examples: bool) -> Iterator[Trial]:
        examples = [caught for call in self._subject.calls[:MOST_CALLS_EXPLORED] for caught in self._caught(call)]
        if not examples or not all(map(is_plain, examples[0].tensors.values())):
            self._emit(Unchecked("its contract", "it was not called with ordinary dense tensors"))
            return
        self._example = example = examples[0]
        try:
            example.run(ZEROS)  # which may still build something
            self._reference = example.run(ZEROS)
            seconds = min(timeit.repeat(functools.partial(example.run, ZEROS), number=1, repeat=2)) - _OWN_SECONDS
        except Exception as error:  # a kernel may refuse in any way
            reason = f"called again on copies of its arguments, it raises {summary(error)}"
            self._emit(Unchecked("its contract", reason))
            return
        self._unsteady = self._differing(example, self._reference, example.run(ONES))
        if reports_examples:
            self._emit(self._capture.hidden_state(example, self._hidden_inputs()))
            if not isinstance(example, FunctionCall):
                op = describe_op(example.kernel, self._subject.describer)
                keywords = dispatch.keyword_only(example.kernel)
                self._emit(Declared(op, tuple(example.arguments), tuple(keywords), dispatch.defaults(example.kernel)))
            for kernel_call in examples[:MOST_SIGNATURES]:
                self._sample(kernel_call)
        variations = ArgumentVariations(example.arguments)
        altered = [*variations.for_writes(), *(variations.for_outputs() if self._reference.result is not None else ())]
        # Skipped in the trial rather than here, so that the numbers are the same in each process.
        yield from (Trial(functools.partial(self._alter, variation, seconds)) for variation in altered)
        variants = InputVariations(self._subject).all()
        variants = [variant for variant in variants if variant.variation.kind in (Varied.SHAPE, Varied.SETTING)]
        for variant in variants[: None if seconds < 0 else _MOST_IF_SLOW]:
            yield Trial(functools.partial(self._vary, variant))

    def _caught(self, call: Call, most: int = MOST_SIGNATURES) -> list[KernelCall]:
        caught: list[KernelCall] = []
        exercise(self._subject, call, self._capture.catching(caught, most, self._subject.kept))
        return caught

    def _hidden_inputs(self) -> tuple[str, ...]:
        """Return the names of the tensors that the kernel reads without being given them, as by a stored address."""

        def reads(names: list[str]) -> bool:
            with self._subject.fresh(Call()):
                for name in names:
                    self._subject.kept[name].data.add_(1)
                run = self._example.attempt(ZEROS)  # a kernel that refuses the new values has read them
                return not run or bool(self._differing(self._example, self._reference, run) - self._unsteady)

        names = [name for name, kept in self._subject.kept.items() if _can_be_shifted(kept)]
        if not names or not reads(names):
            return ()
        while len(names) > 1:
            first, rest = names[: len(names) // 2], names[len(names) // 2 :]
            names = first if reads(first) else rest
        return tuple(names)

    def _alter(self, altered: ArgumentVariation, seconds: float) -> None:
        if altered.growth <= 3 or altered.kind is Varied.HELD_OUT or seconds * altered.growth < _LONGEST_RUN:
            self._sample(altered.applied_to(self._example))

    def _vary(self, variant: Variant) -> None:
        """Sample the calls for other inputs. The target computes the sizes that argument variations can only guess."""
        for call in self._caught(variant.make(), MOST_PER_TRIAL):
            self._sample(call.varied(call.arguments, variant.variation))

    def _sample(self, call: KernelCall) -> None:
        if not (run := call.attempt(ZEROS)) or not (again := call.attempt(ONES)):
            return
        kind, argument = call.variation.kind, call.variation.argument
        outputs = [value for value in run.outputs.values() if isinstance(value, torch.Tensor) and is_plain(value)]
        expected = self._unsteady | ({Label(Part.ARGUMENT, argument)} if kind is Varied.VALUES else set())
        is_compared = bool(argument) and kind in (Varied.LAYOUT, Varied.VALUES)
        self._emit(
            Sample(
                call.variation,
                {label.path: layout_of(tensor) for label, tensor in call.tensors.items()},
                dict(_settings(call.arguments)),
                call.contract(run, again),
                is_blank=all(map(_is_blank, outputs)),
                is_faulty=bool(run.overruns or self._differing(call, run, again) - self._unsteady),
                differs=is_compared and bool(self._differing(call, self._reference, run) - expected),
            )
        )

    @staticmethod
    def _differing(call: KernelCall, first: Run, second: Run) -> set[Label]:
        return {found.what for found in differences(first.values, second.values, call.tolerance.loosened())}


def _settings(arguments: Any) -> Iterator[tuple[str, str]]:
    for name, value in arguments.items():
        is_sequence = isinstance(value, list | tuple)
        if is_sequence:
            yield f"len({name})", str(len(value))
        for label, leaf in leaves(value, name) if is_sequence else [(name, value)]:
            if isinstance(leaf, torch.device):
                yield label, f"{DEVICE}{leaf.type}"
            elif not isinstance(leaf, torch.Tensor):
                yield label, repr(leaf) if type(leaf) in _SOURCES else "..."


def _is_blank(output: torch.Tensor) -> bool:
    """Return whether it holds one value throughout. A single element always does, so it has to be zero."""
    integers = bits(output)
    return bool((integers == integers.flatten()[:1]).all() if output.numel() > 1 else not integers.any())
