"""Makes other values for the trial calls of adapted code. A trial runs in the user's process, and must not crash it."""

from collections.abc import Iterator

import torch

from ..kernels import randomness
from ..kernels.call import KernelCall
from ..kernels.variations import with_larger_values
from ..values.tensors import has_arithmetic


def with_other_values(call: KernelCall) -> Iterator[KernelCall]:
    """Yield calls that show a write or a size that depends on values. Integers stay, since they may be indices."""
    floats = {name: tensor for name, tensor in call.arguments.items() if has_arithmetic(tensor) and tensor.numel()}
    larger, is_alone = with_larger_values(call).arguments, len(call.arguments) == 1
    for change in (None, torch.abs, _half_zeroed):
        changed = {name: change(old) if change else larger[name] for name, old in floats.items()}
        safe = {name: _in_range(changed[name], old, is_alone=is_alone) for name, old in floats.items()}
        yield call.varied({**call.arguments, **safe}, call.variation)


def _half_zeroed(tensor: torch.Tensor) -> torch.Tensor:
    keeps = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(randomness.SEED), device="cpu") < 0.5
    return tensor * keeps.to(tensor.device)


def _in_range(changed: torch.Tensor, original: torch.Tensor, *, is_alone: bool) -> torch.Tensor:
    """Return the changed values as far as they are safe.

    A kernel may compute a place in memory from a mask, a length, a probability or a coordinate.
    """
    low, high = (ends := torch.stack(original.aminmax())).tolist()
    if low == high == 0:
        return changed
    if torch.equal(original, original.round()):
        may_be_mask = low >= 0 and not is_alone
        is_valid_index = (changed.frac() == 0) & (changed >= 0) & (changed <= high)
        return original if may_be_mask else torch.where(is_valid_index, changed, original)
    if not low <= high:  # it holds a NaN
        return original
    if low < 0 < high and max(-low, high) > 1:
        return changed
    # The least step outwards shows code that keeps a running maximum. A whole number may be the limit itself.
    wider = ends.nextafter(ends.new_tensor([-torch.inf, torch.inf]))
    least, most = torch.where((ends.frac() == 0) | (wider.frac() == 0), ends, wider)
    return changed.clamp(least.clamp(max=0), most)
