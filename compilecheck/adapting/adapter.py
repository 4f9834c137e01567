"""Decides how a call that Dynamo cannot trace goes into the graph."""

import hashlib
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch

from .._torch.adapting import ops, runtime
from .._torch.adapting.calls import TracedCall
from .._torch.adapting.templates import filler, leaves_of, template_of
from .._torch.wrapping.real_calls import Modes
from ..kernels import randomness
from ..model.errors import CannotAdapt
from ..model.log import log_error
from ..ops.keys.state import State
from .callee import Callee, is_constant
from .kernel import Kernel
from .learning import learn
from .program_state import functions_of, globals_named


class Adapter:
    def __init__(self, covers: Callable[[object], bool]) -> None:
        self.covers = covers

    def call_as_op(self, call: TracedCall) -> Any:
        if refusal := call.earlier_refusal:
            raise refusal
        template, fakes = call.lower(), call.fakes
        wants = tuple(fake.requires_grad for fake in fakes)
        callee = Callee(call.name, call.function, template, tuple(call.modules), wants, call.inputs, Modes.now())
        _refuse_pending_writes(call, callee)
        if not fakes:
            return _as_constant(call, callee)
        layouts = [(fake.dtype, fake.device, str(fake.shape), str(fake.stride())) for fake in fakes]
        signature = callee.identity, *layouts, str(call.integers), call.may_be_recomputed
        known = call.trace.for_this_compile("adapted")
        if signature not in known:
            known[signature] = _learned(call, callee)
        if isinstance(found := known[signature], CannotAdapt):
            raise found
        kernel, guard_sizes = found
        guard_sizes([*(size for fake in fakes for size in fake.shape), *call.integers])
        return _as_op(call, kernel)


def _learned(call: TracedCall, callee: Callee) -> Any:
    try:
        with runtime.during_a_compile(call.trace), randomness.preserved():
            return learn(call, callee)
    except CannotAdapt as refusal:
        return refusal


def _as_op(call: TracedCall, kernel: Kernel) -> Any:
    plan, fakes = kernel.plan, call.fakes
    for index in plan.written:
        if sum(fake.untyped_storage() is fakes[index].untyped_storage() for fake in fakes) > 1:
            raise CannotAdapt(call.name, "it writes to an argument that shares its memory with another")
        if index not in plan.tracked and call.is_saved_for_backward(index):
            raise CannotAdapt(call.name, "it writes to an argument that an earlier operation saved for its backward")
    if any(None in output.sizes for output in plan.outputs):
        call.allow_sizes_from_values()
    remembers = plan.is_random and call.may_be_recomputed
    outputs = call.add_op(_registered(kernel), suits_cuda_graphs=not kernel.obstacle, remembers=remembers)
    results = outputs[: len(plan.outputs)]
    written = {
        index: call.write(index, values, is_tracked=index in plan.tracked)
        for index, values in zip(plan.written, outputs[len(results) :], strict=False)
    }
    tensors = [results.pop(0) if index is None else written[index] for index in plan.sources]
    reason = "a result shares memory with another tensor, and later code writes to one of the two"
    call.refuse_if_written([[*call.tensors, *tensors][at] for at in plan.aliased], CannotAdapt(call.name, reason))
    if kernel.globals_written:
        refusal = CannotAdapt(call.name, "it writes to a global that the compiled code reads")
        call.refuse_at_the_end(lambda: not call.trace.reads().keys().isdisjoint(kernel.globals_written), refusal)
    return call.lifted(plan.result, tensors)


def _registered(kernel: Kernel) -> str:
    """Return the kernel's key. It holds all that a graph takes from the kernel, since torch's caches see only that."""
    stem = f"{kernel.callee.name}:{hashlib.sha256(kernel.description.encode()).hexdigest()[:16]}"
    # Kernels with one description give the same graph, so it does not matter which of them gets which number.
    for key in (f"{stem}:{number}" for number in itertools.count()):
        earlier: Any = ops.KERNELS.setdefault(key, kernel)
        if earlier.callee.identity == kernel.callee.identity or not earlier.callee.is_alive:
            ops.KERNELS[key], kernel.key = kernel, key
            return key
    raise AssertionError


def _as_constant(call: TracedCall, callee: Callee) -> Any:
    """Run a function that takes no tensor now, and again as a guard before each call of the graph."""
    function = _with_its_cache(callee.function)

    def result() -> Any:
        args, kwargs = filler(callee.template)((), sizes)
        return template_of(callee.modes.call(lambda: function(*args, **kwargs)), [])

    def holds(_: object) -> bool:
        try:
            return bool(result() == expected)
        except Exception as error:  # the graph is then compiled again, which shows the error
            log_error(f"The guard on {callee.name}", error)
            return False

    sizes = list(map(int, call.integers))
    with runtime.during_a_compile(call.trace):
        try:
            expected = result()
        except Exception as error:  # adapted code may raise anything
            raise CannotAdapt(call.name, f"it raised {error!r}") from error
        if not all(map(is_constant, leaves_of(expected))) or not holds(None):
            raise CannotAdapt(call.name, "it takes no tensor, and returns no constant")
    call.trace.guard(holds, f"{call.name} returns what it returned when it was compiled")
    return call.lifted(expected, ())


def _with_its_cache(function: Any) -> Any:
    """Dynamo traces through an `lru_cache`, so the function that it hands over may be the one inside."""
    wrapper = getattr(sys.modules.get(function.__module__), getattr(function, "__name__", ""), None)
    return wrapper if hasattr(wrapper, "cache_info") and getattr(wrapper, "__wrapped__", None) is function else function


def _refuse_pending_writes(call: TracedCall, callee: Callee) -> None:
    """The op sees the real objects, and Dynamo applies what traced code assigns only after the graph has run."""
    if not (writes := call.trace.pending_writes()):
        return
    arguments = {id(tensor) for module, _ in callee.modules for tensor in _tensors_of(module.get())}
    changed = [
        place
        for place in State().add((*callee.objects, *functions_of(callee))).touches(writes)
        if place[0] not in arguments
    ]
    for scope, name in globals_named(callee):
        changed += (place for place in writes if place == (id(scope), name) or place[0] == id(scope[name]))
    if changed:
        raise CannotAdapt(call.name, f"it may read `{writes[changed[0]]}`, which the compiled code changes before it")


def _tensors_of(module: torch.nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]
