"""The callable under test, and running it from the same starting point every time."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..model.code import Owner
from . import randomness
from .calls import Call, signature_of
from .describe import Describer
from .gradients import backward, leaf_under
from .holders import Holder
from .state import KeptState, reachable
from .tensors import copied, is_plain, kept, leaves, same_bytes, tensors_in

_LARGEST_KEPT = 2**29


@dataclass
class Observation:
    """Everything that one call produced or changed, by the name a user would give it."""

    values: dict[str, Any] = field(default_factory=dict)
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)
    ran_backward: bool = False
    backward_error: Exception | None = None
    generators_used: frozenset[str] = frozenset()
    is_whole: bool = True
    untouched: set[str] = field(default_factory=set)
    """Those of the values that are inputs or kept tensors, as they were before the call."""

    def without_large_values(self) -> "Observation":
        """Running again costs less than holding them while a backend makes its own copies."""
        tensors = tensors_in([self.values, self.gradients]).values()
        if sum(tensor.nbytes for tensor in tensors if is_plain(tensor)) <= _LARGEST_KEPT:
            return self
        return replace(self, values={}, gradients={}, is_whole=False)


class Subject:
    def __init__(self, target: Callable[..., Any], name: str, calls: Sequence[Call], describer: Describer) -> None:
        self.target, self.name, self.calls, self.describer = target, name, calls, describer

        def search(root: object, label: str) -> dict[str, torch.Tensor]:
            return reachable(root, label, lambda fn: describer.owner(fn.__code__.co_filename) is Owner.USER)

        state, holders = search(target, name), {}
        for call in calls:  # objects among the arguments are shared between runs, not copied
            for label, value in self.named_inputs(call):
                if not isinstance(value, torch.Tensor):
                    state |= search(value, label)
                    holders[id(value)] = Holder(value, label)
        self._state, self._holders = KeptState(state), list(filter(None, holders.values()))

    @property
    def kept(self) -> dict[str, torch.Tensor]:
        return self._state.tensors

    @property
    def kept_tensors(self) -> list[torch.Tensor]:
        return list(self.kept.values())

    def keep_state(self) -> None:
        """What the kept tensors hold now is what they are put back to."""
        self._state = KeptState(self.kept)

    def named_arguments(self, call: Call) -> dict[str, Any]:
        return {**dict(zip(self.parameter_names(call), call.args, strict=True)), **call.kwargs}

    def parameter_names(self, call: Call) -> list[str]:
        """A name for each positional argument."""
        signature = signature_of(self.target)
        parameters = list(signature.parameters.values()) if signature else []
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
        return names[: len(call.args)] + [f"{rest}[{index}]" for index in range(len(call.args) - len(names))]

    def named_inputs(self, call: Call) -> Iterator[tuple[str, Any]]:
        for name, value in self.named_arguments(call).items():
            yield from leaves(value, name)

    @contextlib.contextmanager
    def fresh(self, call: Call) -> Iterator[Call]:
        """Copies of the inputs under a fixed seed. Kept tensors are put back afterwards."""
        randomness.seed(call.seed)
        try:
            yield _twin_of(call.made())
        except BaseException:
            with contextlib.suppress(RuntimeError):  # after a GPU fault, every CUDA call raises
                self._state.restore()
            raise
        finally:
            for holder in self._holders:
                holder.restore()
        self._state.restore()

    def observe(
        self,
        function: Callable[..., Any],
        call: Call,
        *,
        jitter: float = 0.0,
        around_backward: contextlib.AbstractContextManager[object] | None = None,
    ) -> Observation:
        """Run forward and backward. `jitter` first moves each float by about that share of itself."""
        with self.fresh(call) as twin:
            inputs = {name: value for name, value in self.named_inputs(twin) if isinstance(value, torch.Tensor)}
            if jitter:
                _shake([*inputs.values(), *self._state.tensors.values()], jitter)
            names = {id(leaf_under(tensor)): name for name, tensor in (self._state.tensors | inputs).items()}
            before = randomness.fingerprint()
            output = invoke(function, twin)
            after = randomness.fingerprint()
            seen = Observation(generators_used=frozenset(name for name in after if after[name] != before[name]))
            for name, value in leaves(output, "output"):
                seen.values["the output" if name == "output" else f"`{name}`"] = kept(value)
            self._record_writes(seen, dict(self.named_inputs(call)), inputs)
            try:
                with around_backward or contextlib.nullcontext():
                    gradients = backward(output)
                for leaf, gradient in gradients:
                    seen.ran_backward = True
                    name = f"`{names[id(leaf)]}`" if id(leaf) in names else f"the tensor at {id(leaf):#x}"
                    if gradient is not None:
                        seen.gradients[f"the gradient of {name}"] = gradient
            except Exception as error:
                seen.backward_error = error
            return seen

    def replaced_tensors(self) -> dict[str, torch.Tensor]:
        """Those that a run has put into the objects among the arguments."""
        return {name: tensor for holder in self._holders for name, tensor in holder.replaced().items()}

    def has_written(self, call: Call, twin: Call) -> bool:
        """Whether a run on the twin has changed its tensors, or the kept ones."""
        pairs = zip(self.named_inputs(call), self.named_inputs(twin), strict=False)
        tensors = (
            (given, used) for (_, given), (_, used) in pairs if isinstance(used, torch.Tensor) and is_plain(used)
        )
        return bool(self._state.changed()) or not all(same_bytes(*pair) for pair in tensors)

    def _record_writes(self, seen: Observation, given: dict[str, Any], inputs: dict[str, torch.Tensor]) -> None:
        # What was not written is recorded as the original itself, which costs no memory.
        for name, tensor in inputs.items():
            untouched = is_plain(tensor) and same_bytes(given[name], tensor)
            seen.values[f"`{name}` after the call"] = given[name] if untouched else tensor.detach()
            seen.untouched.update([f"`{name}` after the call"] if untouched else [])
        for name, tensor in self.replaced_tensors().items():
            seen.values[f"`{name}` after the call"] = kept(tensor)
        changed = set(self._state.changed())
        for name, original in self._state.originals.items():
            value = kept(self._state.tensors[name]) if name in changed else original
            if seen.values.setdefault(what := f"`{name}` after the call", value) is original:
                seen.untouched.add(what)


def _twin_of(call: Call) -> Call:
    return Call(*copied((tuple(call.args), dict(call.kwargs))))


def invoke(function: Callable[..., Any], call: Call) -> Any:
    output = function(*call.args, **call.kwargs)
    synchronize()  # a faulty launch is reported by whichever call comes next
    return output


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def gpu_works() -> bool:
    try:
        synchronize()
    except RuntimeError:
        return False
    return True


def came_from_target(error: BaseException) -> bool:
    """Whether `observe` raised this out of the call itself, rather than from our own bookkeeping."""
    return any(frame.f_code is invoke.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))


def _shake(tensors: list[torch.Tensor], share: float) -> None:
    generator = torch.Generator().manual_seed(randomness.SEED)
    for tensor in tensors:
        if is_plain(tensor) and tensor.is_floating_point() and tensor.itemsize > 1 and 0 not in tensor.stride():
            noise = torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor.device)
            tensor.data.add_((tensor.data * noise * share).nan_to_num(0, 0, 0).to(tensor.dtype))
