"""Runs adapted code inside an op as it would run in an uncompiled program."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch._dynamo import eval_frame
from torch.autograd.graph import GradientEdge
from torch.nn.utils.stateless import _reparametrize_module

from ..wrapping.real_calls import as_in_the_program, outside_of_export
from ..wrapping.trace import Trace

_AUTOGRAD_KEYS = (DispatchKey.AutogradFunctionality, DispatchKey.AutogradOther, DispatchKey.ADInplaceOrView)
_USES_OF_AN_UNSHARED_STORAGE = 2
"""One is the tensor's, and one that of the storage's Python object."""


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Let autograd record again, although the dispatcher has already passed it on its way to the op."""
    with contextlib.ExitStack() as stack:
        for key in _AUTOGRAD_KEYS:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        # A checkpoint around the compiled function must not take over what is saved in here.
        # Hooks drop a saved tensor's Python attributes, so ours are installed only to override outer ones.
        outer_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
        if outer_hooks is None or outer_hooks(True):
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_packed, _unpacked))
        yield


def _packed(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return tensor.detach(), tensor._version


def _unpacked(packed: tuple[torch.Tensor, int]) -> torch.Tensor:
    """Make the check that autograd leaves out for a tensor that went through hooks."""
    if packed[0]._version != packed[1]:
        raise RuntimeError("a tensor that adapted code has saved was modified by an inplace operation")
    return packed[0]


@contextlib.contextmanager
def without_hooks(edges: Sequence[GradientEdge]) -> Iterator[None]:
    """Take the gradient hooks off the leaves at these edges. They run once the outer graph has the whole gradient."""
    leaves = (edge.node.variable for edge in edges if isinstance(edge.node, torch._C._functions.AccumulateGrad))
    hooks = [(leaf._backward_hooks, dict(leaf._backward_hooks)) for leaf in leaves if leaf._backward_hooks]
    for live, _ in hooks:
        live.clear()
    try:
        yield
    finally:
        for live, saved in hooks:
            live.update(saved)


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def marked_like(original: torch.Tensor, stand_in: torch.Tensor) -> torch.Tensor:
    """Give a stand-in the original's attributes and `grad`, and make it pass for a `Parameter` if that is one."""
    vars(stand_in).update(vars(original), **{"_is_param": True} if isinstance(original, torch.nn.Parameter) else {})
    is_alike = original.is_leaf and stand_in.is_leaf and original.shape == stand_in.shape
    if is_alike and original.grad is not None:
        stand_in.grad = original.grad
    return stand_in


@contextlib.contextmanager
def during_a_compile(trace: Trace) -> Iterator[None]:
    """Compute on real tensors, and put back what Dynamo requires to stay as it is."""
    threads, stance = torch.get_num_threads(), eval_frame._stance
    eval_frame._stance = eval_frame.DynamoStance("force_eager")  # adapted code may call `torch.compile` itself
    try:
        with outside_of_export(), as_in_the_program(trace), torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        eval_frame._stance = stance
        if torch.get_num_threads() != threads:  # numba's first launch changes it
            torch.set_num_threads(threads)


@contextlib.contextmanager
def recording_syncs(waits: list[object]) -> Iterator[None]:
    """Append to the list whenever torch makes the host wait for a GPU."""
    if not torch.cuda.is_initialized():
        yield
        return
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    waits += [warning for warning in caught if "called a synchronizing" in str(warning.message)]


def with_tensors(module: torch.nn.Module, tensors: dict[str, torch.Tensor]) -> Any:
    """Return a context in which the module has these parameters and buffers. On exit, the dict has any new ones."""
    return _reparametrize_module(module, tensors)


def is_sole_owner(tensor: torch.Tensor) -> bool:
    """Return whether nothing else has the tensor's memory, so that compiled code may reuse it."""
    storage = tensor.untyped_storage()
    return bool(storage.resizable() and torch._C._storage_Use_Count(storage._cdata) <= _USES_OF_AN_UNSHARED_STORAGE)


def has_external_storage(tensor: torch.Tensor) -> bool:
    return not tensor.untyped_storage().resizable()


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy with the same strides, which needs no gradient."""
    tensor = tensor.detach()
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_contiguous():
        return tensor.clone()
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((extent,), (1,)).clone().as_strided(tensor.shape, tensor.stride()).data


def edge_to(tensor: torch.Tensor) -> GradientEdge:
    """In torch 2.7 an edge does not keep a Python Function's node alive, so this one goes through a native node."""
    return GradientEdge(tensor.view_as(tensor).grad_fn, 0)


def keeps_graph() -> bool:
    """Return whether the running backward was called with `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def is_in_forward_mode() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def edge_to_input(tensor: torch.Tensor) -> GradientEdge | None:
    """Return the edge that the gradient of a tensor arrives at, even if the tensor is written afterwards."""
    if tensor.grad_fn or not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor.grad_fn and GradientEdge(tensor.grad_fn, 0)
    return GradientEdge(tensor.view_as(tensor).grad_fn.next_functions[0][0], 0)


def was_written_in_place(tensor: torch.Tensor) -> bool:
    """Return whether a tensor that started at version 0 has been written since."""
    return bool(tensor._version)
