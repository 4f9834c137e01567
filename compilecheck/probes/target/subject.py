"""Holds the callable under test, and runs it from a known state."""

import contextlib
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..._torch.gpu import synchronize
from ...kernels import randomness
from ...model.audit import Origin
from ...model.code import Owner
from ...model.kernels import Label, Part
from ...values.classes import LITERALS, has_native_state
from ...values.copying import copied, is_copied, kept
from ...values.scopes import container_scopes, object_scopes
from ...values.snapshots import Snapshot
from ...values.tensors import is_plain, same_bytes
from ...values.walk import MOST_PARTS, Node, leaves, tensors_in, walk
from .calls import Call, signature_of
from .describe import Describer
from .gradients import backward, leaf_under
from .observation import Ending, Observation
from .state import Root, State


class Subject:
    def __init__(self, target: Callable[..., Any], name: str, calls: Sequence[Call], describer: Describer) -> None:
        self.target, self.name, self.calls, self.describer = target, name, calls, describer
        self.is_large = False
        """Few variants of its inputs are tried."""
        self._inputs: Callable[[], Call | None] = lambda: None
        shared = {id(value): (label, value) for call in calls for label, value in self._shared_parts(call)}
        self.state = State((name, target), list(shared.values()), lambda file: describer.owner(file) is Owner.USER)

    def _shared_parts(self, call: Call) -> Iterator[Root]:
        """Yield what `copied` leaves as it is among the arguments. Every run has these in common."""
        nodes = walk(self.named_arguments(call).items(), lambda value: container_scopes(value) * is_copied(value))
        for label, value, scopes, _ in nodes:
            if isinstance(value, torch.Tensor):
                yield from _attached(label, value)
            elif not scopes and type(value) not in LITERALS:
                yield label, value

    @property
    def kept(self) -> dict[str, torch.Tensor]:
        return self.state.start.tensors

    @property
    def kept_tensors(self) -> list[torch.Tensor]:
        return list(self.kept.values())

    def origin_of(self, tensor: torch.Tensor) -> Origin:
        """Return where the tensor's memory comes from, in the running call."""
        call = self._inputs()
        inputs = tensors_in([call.args, call.kwargs]).values() if call else ()
        for origin, others in ((Origin.KEPT, self.kept_tensors), (Origin.INPUT, inputs)):
            if any(is_plain(other) and other.untyped_storage() is tensor.untyped_storage() for other in others):
                return origin
        return Origin.COMPUTED

    def keep_state(self) -> None:
        """Make the state as it is now the one that runs start from."""
        self.state.first = self.state.start = self.state.now(self.state.start)

    def named_arguments(self, call: Call) -> dict[str, Any]:
        return {**dict(zip(self.parameter_names(call), call.args, strict=True)), **call.kwargs}

    def parameter_names(self, call: Call) -> list[str]:
        """Return a name for each positional argument."""
        signature = signature_of(self.target)
        parameters = list(signature.parameters.values()) if signature else []
        names = [arg.name for arg in parameters if arg.kind in (arg.POSITIONAL_ONLY, arg.POSITIONAL_OR_KEYWORD)]
        rest = next((arg.name for arg in parameters if arg.kind is arg.VAR_POSITIONAL), "args")
        return names[: len(call.args)] + [f"{rest}[{index}]" for index in range(len(call.args) - len(names))]

    def named_inputs(self, call: Call) -> Iterator[tuple[str, Any]]:
        for name, value in self.named_arguments(call).items():
            yield from leaves(value, name)

    @contextlib.contextmanager
    def fresh(self, call: Call) -> Iterator[Call]:
        """Give copies of the inputs, under a fixed seed and in the call's state. The state is put back afterwards."""
        randomness.seed(call.seed)
        put_back = self.state.start.restore if call.state else self.state.settle
        if call.state:
            call.state.restore()
        try:
            made = call.made()
            twin = Call(*copied((tuple(made.args), dict(made.kwargs))))
            self._inputs = weakref.ref(twin)
            yield twin
        except BaseException:
            with contextlib.suppress(RuntimeError):  # after a GPU fault, every CUDA call raises
                put_back()
            raise
        put_back()

    def observe(
        self,
        function: Callable[..., Any],
        call: Call,
        *,
        around_backward: contextlib.AbstractContextManager[object] | None = None,
    ) -> Observation:
        """Run forward and backward."""
        with self.fresh(call) as twin:
            start, given = call.state or self.state.start, dict(self.named_inputs(twin))
            sources = start.tensors | {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
            names = {id(leaf_under(tensor)): name for name, tensor in sources.items()}
            before = randomness.fingerprint()
            output = invoke(function, twin)
            after = randomness.fingerprint()
            seen = Observation(generators_used=frozenset(name for name in after if after[name] != before[name]))
            _record_output(seen, output)
            stored, originals = _stored_since(start), dict(self.named_inputs(call))
            wanting = (name for name, value in given.items() if _wants_gradient(value))
            intact = {_after(name) for name in wanting if same_bytes(originals[name], given[name])}
            with around_backward or contextlib.nullcontext():
                _record_gradients(seen, [output, stored], names)
            for tensor in stored:  # the next call's backward must end there
                with contextlib.suppress(RuntimeError):  # a view cannot be detached in place
                    tensor.detach_()
            self._record_ending(seen, start, call, twin, given)
            seen.overwritten = intact - seen.untouched
            return seen

    def _record_ending(self, seen: Observation, start: Snapshot, call: Call, twin: Call, given: dict[str, Any]) -> None:
        """Record the state after the call. An unwritten tensor is recorded as the original, which costs no memory."""
        originals, inputs = dict(self.named_inputs(call)), dict(self.named_inputs(twin))
        changes_inputs = inputs.keys() != given.keys() or any(inputs[name] is not given[name] for name in inputs)
        tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
        for name, tensor in tensors.items():
            is_same = tensor is given.get(name) and is_plain(tensor) and same_bytes(originals[name], tensor)
            seen.afterwards[_after(name)] = originals[name] if is_same else tensor.detach()
            seen.untouched.update([_after(name)] * is_same)
            changes_inputs |= is_plain(tensor) and not is_same
        state = self.state.now(start) if start.changes() or start.written() else start
        for name, values in state.copies.items():
            if seen.afterwards.setdefault(_after(name), values) is start.copies.get(name):
                seen.untouched.add(_after(name))
        passed = {name: value for name, value in inputs.items() if type(value) in (int, float)}
        numbers = self.state.own_numbers(state) | passed
        seen.numbers = {_after(name): number for name, number in numbers.items()}
        seen.too_large += [Label(Part.ARGUMENT, name) for name in state.cut]
        seen.changes_state = changes_inputs or state is not start
        if seen.changes_state:
            size = sum(tensor.nbytes for tensor in tensors.values() if changes_inputs and is_plain(tensor))
            seen.ending = Ending(state, twin if changes_inputs else None, size + state.new_bytes * (state is not start))


def _attached(label: str, tensor: torch.Tensor) -> Iterator[Root]:
    """Yield the tensors that are attributes of this one, as `weight.main_grad` is."""
    attributes = vars(tensor).items() if is_plain(tensor) else ()
    return ((f"{label}.{name}", value) for name, value in attributes if isinstance(value, torch.Tensor))


def _wants_gradient(value: object) -> bool:
    return isinstance(value, torch.Tensor) and is_plain(value) and value.requires_grad


def _after(name: str) -> Label:
    return Label(Part.AFTERWARDS, name)


def _record_output(seen: Observation, output: object) -> None:
    for node in walk([("", output)], object_scopes, MOST_PARTS):
        what = Label(Part.OUTPUT, node.label)
        if node.is_cut:
            seen.too_large.append(what)
        elif _has_own_content(node):
            seen.outputs[what] = kept(node.value)


def _has_own_content(node: Node) -> bool:
    kind = type(node.value)
    is_container = isinstance(node.value, dict | list | tuple) or kind.__module__ in ("types", "collections")
    return not node.scopes or (has_native_state(kind) and not is_container)


def _stored_since(start: Snapshot) -> list[torch.Tensor]:
    """Return the results that the call has left in the state and that need gradients, as an auxiliary loss does."""
    changed = {change.saved.scope.label(change.saved.owner, change.key): change.after for change in start.changes()}
    tensors = tensors_in(dict(sorted(changed.items())), open_=object_scopes).values()
    return [tensor for tensor in tensors if tensor.grad_fn]


def _record_gradients(seen: Observation, results: object, names: dict[int, str]) -> None:
    try:
        gradients = backward(results)
    except Exception as error:  # the user's backward may raise anything
        seen.backward_error = error
        return
    seen.ran_backward = bool(gradients)
    for leaf, gradient in gradients:
        if gradient is not None:
            seen.gradients[Label(Part.GRADIENT, names.get(id(leaf), str(id(leaf))))] = gradient


def invoke(function: Callable[..., Any], call: Call) -> Any:
    output = function(*call.args, **call.kwargs)
    synchronize()  # a faulty launch is reported by whichever call comes next
    return output


def came_from_target(error: BaseException) -> bool:
    """Return whether `observe` raised this out of the call itself, rather than from our own bookkeeping."""
    return any(frame.f_code is invoke.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))
