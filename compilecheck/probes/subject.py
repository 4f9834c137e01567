"""The callable under test, and running it from the same starting point every time."""

import contextlib
import inspect
import reprlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .._torch.custom_ops import implementation
from .._torch.entry import uncompiled
from ..model.code import Owner
from ..model.specs import TensorSpec
from . import randomness
from .describe import Describer
from .tensors import KeptState, copied, is_plain, leaves, reachable, same_bytes


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class Observation:
    """Everything that one call produced or changed, by the name a user would give it."""

    values: dict[str, Any] = field(default_factory=dict)
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)
    ran_backward: bool = False
    backward_error: Exception | None = None
    drew_random_numbers: bool = False


def signature_of(target: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature | None:
    target, _ = uncompiled(target)
    function = target.forward if isinstance(target, torch.nn.Module) else implementation(target) or target
    try:
        return inspect.signature(function, follow_wrapped=follow_wrapped)
    except (TypeError, ValueError):
        return None


def spelled(call: Call) -> tuple[str, ...]:
    """The arguments as `-i` would take them, as far as it can."""

    def spell(value: object) -> str:
        if isinstance(value, torch.Tensor) and not value.is_nested:
            dtype, device = str(value.dtype).removeprefix("torch."), str(value.device)
            return str(
                TensorSpec(
                    dtype, tuple(value.shape), None if device == "cpu" else device, value.requires_grad
                )
            )
        if isinstance(value, int | float | str | bytes | torch.dtype | None):
            return reprlib.repr(value)
        if type(value) in (list, tuple):
            assert isinstance(value, list | tuple)
            return f"[{', '.join(map(spell, value[:4]))}{', ...' if len(value) > 4 else ''}]"
        return f"<{type(value).__name__}>"

    return (*map(spell, call.args), *(f"{name}={spell(value)}" for name, value in call.kwargs.items()))


class Subject:
    def __init__(
        self, target: Callable[..., Any], name: str, calls: Sequence[Call], describer: Describer
    ) -> None:
        self.target, self.name, self.calls = target, name, calls

        def search(root: object, label: str) -> dict[str, torch.Tensor]:
            return reachable(root, label, lambda fn: describer.owner(fn.__code__.co_filename) is Owner.USER)

        kept = search(target, name)
        for call in calls:  # objects among the arguments are shared between runs, not copied
            for label, value in self.named_inputs(call):
                if not isinstance(value, torch.Tensor):
                    kept |= search(value, label)
        self._state = KeptState(kept)

    def parameter_names(self, call: Call) -> list[str]:
        """A name for each positional argument."""
        signature = signature_of(self.target)
        parameters = list(signature.parameters.values()) if signature else []
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
        return names[: len(call.args)] + [f"{rest}[{index}]" for index in range(len(call.args) - len(names))]

    def named_inputs(self, call: Call) -> Iterator[tuple[str, Any]]:
        for name, value in (*zip(self.parameter_names(call), call.args, strict=True), *call.kwargs.items()):
            yield from leaves(value, name)

    @contextlib.contextmanager
    def fresh(self, call: Call) -> Iterator[Call]:
        """Copies of the inputs under a fixed seed. Kept tensors are put back afterwards."""
        randomness.seed()
        try:
            yield Call(*copied((tuple(call.args), dict(call.kwargs))))
        except BaseException:
            with contextlib.suppress(RuntimeError):  # after a GPU fault, every CUDA call raises
                self._state.restore()
            raise
        self._state.restore()

    def observe(self, function: Callable[..., Any], call: Call, *, jitter: float = 0.0) -> Observation:
        """Run forward and backward. `jitter` first moves each float by about that share of itself."""
        with self.fresh(call) as twin:
            inputs = {
                name: value for name, value in self.named_inputs(twin) if isinstance(value, torch.Tensor)
            }
            if jitter:
                _shake([*inputs.values(), *self._state.tensors.values()], jitter)
            names = {id(_leaf_under(tensor)): name for name, tensor in (self._state.tensors | inputs).items()}
            before = randomness.fingerprint()
            output = _invoke(function, twin)
            seen = Observation(drew_random_numbers=randomness.fingerprint() != before)
            for name, value in leaves(output, "output"):
                seen.values["the output" if name == "output" else f"`{name}`"] = _kept(value)
            self._record_writes(seen, dict(self.named_inputs(call)), inputs)
            try:
                for leaf, gradient in backward(output):
                    seen.ran_backward = True
                    name = f"`{names[id(leaf)]}`" if id(leaf) in names else f"the tensor at {id(leaf):#x}"
                    if gradient is not None:
                        seen.gradients[f"the gradient of {name}"] = gradient
            except Exception as error:
                seen.backward_error = error
            return seen

    def _record_writes(
        self, seen: Observation, given: dict[str, Any], inputs: dict[str, torch.Tensor]
    ) -> None:
        # What was not written is recorded as the original itself, which costs no memory.
        for name, tensor in inputs.items():
            untouched = is_plain(tensor) and same_bytes(given[name], tensor)
            seen.values[f"`{name}` after the call"] = given[name] if untouched else _kept(tensor)
        changed = set(self._state.changed())
        for name, original in self._state.originals.items():
            value = _kept(self._state.tensors[name]) if name in changed else original
            seen.values.setdefault(f"`{name}` after the call", value)


def _invoke(function: Callable[..., Any], call: Call) -> Any:
    output = function(*call.args, **call.kwargs)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # a faulty launch is reported by whichever call comes next
    return output


def came_from_target(error: BaseException) -> bool:
    """Whether `observe` raised this out of the call itself, rather than from our own bookkeeping."""
    return any(frame.f_code is _invoke.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))


def backward(output: object) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
    """Each leaf's gradient for a fixed random gradient of the output. No `.grad` is changed."""
    roots = [value for _, value in leaves(output, "") if isinstance(value, torch.Tensor) and value.grad_fn]
    if not roots:
        return []
    generator = torch.Generator().manual_seed(randomness.SEED)
    incoming = [
        torch.randn(root.shape, generator=generator, device="cpu").to(root.device, root.dtype)
        if is_plain(root)
        else torch.ones_like(root)
        for root in roots
    ]
    sources = _leaves_of_graph(roots)
    earlier = [leaf.grad for leaf in sources]
    try:
        for leaf in sources:
            leaf.grad = None
        # `autograd.grad` would be simpler, but reentrant checkpoints refuse it.
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.backward(roots, incoming)
        return [(leaf, _kept(leaf.grad)) for leaf in sources]
    finally:
        for leaf, gradient in zip(sources, earlier, strict=True):
            leaf.grad = gradient


def _leaves_of_graph(roots: list[torch.Tensor]) -> list[torch.Tensor]:
    nodes = list(dict.fromkeys(root.grad_fn for root in roots))
    seen = set(nodes)
    for node in nodes:  # grows as it goes
        fresh = dict.fromkeys(parent for parent, _ in node.next_functions if parent and parent not in seen)
        seen.update(fresh)
        nodes += fresh
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _leaf_under(tensor: torch.Tensor) -> torch.Tensor:
    return next(iter(_leaves_of_graph([tensor])), tensor) if tensor.grad_fn else tensor


def _kept(value: Any) -> Any:
    """Safe from later calls, which may reuse an output's memory."""
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _shake(tensors: list[torch.Tensor], share: float) -> None:
    generator = torch.Generator().manual_seed(randomness.SEED)
    for tensor in tensors:
        if (
            is_plain(tensor)
            and tensor.is_floating_point()
            and tensor.itemsize > 1
            and 0 not in tensor.stride()
        ):
            noise = torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor.device)
            tensor.data.add_((tensor.data * noise * share).nan_to_num(0, 0, 0).to(tensor.dtype))
