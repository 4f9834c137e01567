"""Checks whether an op follows the current CUDA stream, and what it does when a CUDA graph replays it."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch

from ..._torch import gpu
from ..._torch.dispatch import Arguments
from ...kernels import memory, randomness
from ...kernels.call import KernelCall, Run, labelled_outputs, labelled_tensors
from ...kernels.memory import ZEROS, Allocations
from ...model.audit import ReplayDiffered, StreamIgnored
from ...model.events import Event, Unchecked
from ...model.kernels import Label, Part
from ...values.compare import Difference, first_difference
from ...values.walk import tensors_in
from ..target.calls import Call
from ..target.exercise import summary
from ..target.variations import with_new_values
from .schema import Describe

_SHORTEST_DELAY = 0.02
_LONGEST_DELAY = 1.0
"""The stream is held up for at most this many seconds. The delay has to outlast the op's work on the host."""


def on_a_busy_stream(call: KernelCall, describe: Describe) -> Iterator[Event]:
    """Hold up a side stream, and queue the op's inputs behind that. A launch elsewhere runs before they arrive."""
    if not (steady := _steady_run(call)):
        reason = "it does not run on the GPU, or two calls with the same arguments disagree"
        yield Unchecked(f"the stream of `{call.name}`", reason)
        return
    with torch.cuda.device(device := _device(call, steady)):
        stream = torch.cuda.Stream(device)
        try:
            seconds = min(_on_stream(call, stream, delay=0)[1] for _ in range(2))
            delay = min(max(10 * seconds, _SHORTEST_DELAY), _LONGEST_DELAY)
            values, _ = _on_stream(call, stream, delay)
        except Exception as error:  # a kernel may refuse in any way
            yield Unchecked(f"the stream of `{call.name}`", f"on a side stream it raises {summary(error)}")
            return
    if found := _difference(call, steady, values):
        yield StreamIgnored(describe(call), found.what, found.detail)


def _on_stream(call: KernelCall, stream: Any, delay: float) -> tuple[dict[Label, Any], float]:
    """Run the op on a stream after a delay. Return its values, and how long the host took over the op."""
    arguments, _ = call.copies(ZEROS, ZEROS)
    copies = labelled_tensors(arguments)
    # Indices stay valid throughout, so that an early launch does no harm.
    late = [label for label, tensor in copies.items() if tensor.is_cuda and not memory.may_be_index(tensor)]
    for label in late:
        memory.fill(copies[label], ZEROS)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), randomness.preserved():
        gpu.hold_up_stream(delay)
        for label in late:
            if label in call.blank:
                memory.fill(copies[label], ZEROS)
            else:
                memory.copy_into(copies[label], call.tensors[label])
        began = time.perf_counter()
        result = call.launch(Allocations(ZEROS, guard=True, waits=False), arguments)
        seconds = time.perf_counter() - began
    torch.cuda.synchronize()
    return labelled_outputs(result) | copies, seconds


def in_a_cuda_graph(call: KernelCall, describe: Describe) -> Iterator[Event]:
    """Capture the op on its arguments, and replay it on other values."""
    what = f"`{call.name}` under CUDA graphs"
    if not any(tensor.is_cuda for tensor in call.tensors.values()):
        return
    if not all(tensor.is_cuda for tensor in call.tensors.values()):
        yield Unchecked(what, "it takes a tensor on the CPU, which a graph cannot follow")
        return
    if call.has_tag("cudagraph_unsafe"):
        return
    renewed = dict(with_new_values(Call((), call.arguments)).kwargs)
    renewed |= {name: value for name, value in call.arguments.items() if Label(Part.ARGUMENT, name) in call.blank}
    later = call.varied(renewed, call.variation)
    if not (steady := _steady_run(later)) or steady.drew_random_numbers:
        yield Unchecked(what, "it draws random numbers, keeps state, or refuses other values")
        return
    try:
        with torch.cuda.device(_device(call, steady)):
            values = _replayed(call, later)
    except Exception as error:  # a kernel may refuse in any way
        yield Unchecked(what, f"it cannot be captured ({summary(error)})")
        return
    if found := _difference(later, steady, values):
        yield ReplayDiffered(describe(call), found.what, found.detail)


def _replayed(call: KernelCall, later: KernelCall) -> dict[Label, Any]:
    arguments, _ = call.copies(ZEROS, ZEROS)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), _without_waiting():  # a capture that fails can spoil the later ones
        _call(call, arguments)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            result = _call(call, arguments)
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    copies = labelled_tensors(arguments)
    for label, copy in copies.items():
        if label in call.blank:
            memory.fill(copy, ZEROS)
        elif copy.numel():
            memory.copy_into(copy, later.tensors[label])
    graph.replay()
    torch.cuda.synchronize()
    outputs = labelled_outputs(result)
    return {label: out.clone() if isinstance(out, torch.Tensor) else out for label, out in outputs.items()} | copies


def _call(call: KernelCall, arguments: Arguments) -> Any:
    return call.launch(Allocations(ZEROS, guard=True, waits=False), arguments)


@contextlib.contextmanager
def _without_waiting() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _steady_run(call: KernelCall) -> Run | None:
    """Return a run on the GPU, or `None` unless a second run agrees with it."""
    first, second = call.attempt(ZEROS), call.attempt(ZEROS)
    if first is None or second is None or _device(call, first) is None:
        return None
    return None if _difference(call, first, second.values) else first


def _difference(call: KernelCall, expected: Run, values: dict[Label, Any]) -> Difference | None:
    actual = {label: values.get(label) for label in expected.values}
    return first_difference(expected.values, actual, call.tolerance)


def _device(call: KernelCall, run: Run) -> torch.device | None:
    tensors = (*call.tensors.values(), *tensors_in(run.result).values())
    return next((tensor.device for tensor in tensors if tensor.is_cuda), None)
