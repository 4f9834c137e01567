"""Makes other values for an example whose results would be the same whatever the code computes."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch

from ...kernels.layouts import LARGEST_VARIED
from ...kernels.randomness import SEED
from ...model.kernels import Label
from ...values.copying import like, map_tensors
from ...values.tensors import has_arithmetic, is_plain, largest, packed_as_uint8
from ..target.calls import Call
from ..target.observation import Observation
from ..target.subject import Subject

_FILLING = 0.5
"""Zeros in the state become this. Being one number, it keeps a fused weight equal to those that it was made from."""


def vacuous_results(seen: Observation) -> set[Label]:
    """Return the outputs that hold only zeros, NaN and infinities, and the gradients that hold no finite number."""
    outputs = {what for what, value in seen.outputs.items() if _is_float(value) and not largest(value)}
    return outputs | {what for what, value in seen.gradients.items() if _is_float(value) and _has_no_number(value)}


def informative_calls(subject: Subject, call: Call, *, is_vacuous: bool) -> Iterator[Call]:
    """Yield the call with its zeros filled in, since a gate of zeros hides what it multiplies.

    For a vacuous example, then yield it with positive inputs, and with inputs between 0 and 1.
    """
    state = start = call.state or subject.state.start
    with subject.fresh(Call(state=start)):
        if zeros := _zeros(start.tensors.values()):
            for tensor in zeros:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.fill_(_FILLING)
            state = subject.state.now(start)
    if zeros or _zeros(value for _, value in subject.named_inputs(call)):
        yield replace(call, state=state, change=functools.partial(_with_floats, torch.clone))
    for change in (torch.abs, torch.sigmoid) if is_vacuous else ():
        yield replace(call, state=state, change=functools.partial(_with_floats, change))


def _is_float(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and is_plain(value)
        and value.is_floating_point()
        and packed_as_uint8(value) is value
    )


def _has_no_number(tensor: torch.Tensor) -> bool:
    return not largest(tensor) and has_arithmetic(tensor) and not bool(tensor.isfinite().any())


def _zeros(values: Iterable[object]) -> list[torch.Tensor]:
    tensors = (value for value in values if isinstance(value, torch.Tensor) and _can_be_filled(value))
    return [tensor for tensor in tensors if tensor.nbytes <= LARGEST_VARIED and not tensor.any()]


def _can_be_filled(tensor: torch.Tensor) -> bool:
    return has_arithmetic(tensor) and bool(tensor.numel()) and 0 not in tensor.stride()


def _with_floats(change: Callable[[torch.Tensor], torch.Tensor], call: Call) -> Call:
    generator = torch.Generator().manual_seed(SEED)

    def changed(tensor: torch.Tensor) -> torch.Tensor:
        if not _can_be_filled(tensor):
            return tensor
        values = tensor.detach()
        if not largest(values) and not values.isinf().any():  # zeros and infinities are a mask
            values = 0.25 + torch.rand(tensor.shape, generator=generator, device="cpu") / 2
        twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
        return like(tensor, twin.copy_(change(values)))

    return Call(*map_tensors(changed, (tuple(call.args), dict(call.kwargs))))
