"""Seeds and restores the global random number generators: torch's, Python's and, if it is loaded, NumPy's."""

import contextlib
import pickle
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch

SEED = 0
GRADIENT_SEED = 7919
"""With a seed that examples use, an incoming gradient would equal an input, which hides errors."""


def seed(number: int = SEED) -> None:
    torch.default_generator.manual_seed(number)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(number)
    random.seed(number)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(number)


def seed_before_start() -> None:
    """Seed every generator, and queue a seed for when CUDA starts. Queueing is too slow to do before each call."""
    seed()
    torch.cuda.manual_seed_all(SEED)


def fingerprint() -> dict[str, object]:
    """Return each generator's state, which differs from an earlier one if anything was drawn in between."""
    states = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]
    numpy = sys.modules.get("numpy")
    return {
        "torch": [state.tolist() for state in states],
        "python": random.getstate(),
        "numpy": numpy and pickle.dumps(numpy.random.get_state(legacy=False)),
    }


def host_fingerprint() -> object:
    """Return the state of the generators that are not on a GPU."""
    states: Any = fingerprint()
    return states["torch"][0], states["python"], states["numpy"]


def portable_state() -> dict[str, Any]:
    """Return each generator's state as numbers and bytes, for `set_portable_state` in another process."""
    numpy = sys.modules.get("numpy")
    legacy = numpy.random.get_state(legacy=False) if numpy else {}
    is_legacy = legacy.get("bit_generator") == "MT19937"
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "python": random.getstate(),
        "numpy": legacy if is_legacy else None,
    }


def set_portable_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
    random.setstate(state["python"])
    if state["numpy"] and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            stack.callback(_restore_cuda, torch.cuda.get_rng_state_all())
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        yield


def _restore_cuda(states: list[torch.Tensor]) -> None:
    with contextlib.suppress(RuntimeError):  # after the target's GPU fault, every CUDA call raises
        torch.cuda.set_rng_state_all(states)
