"""Runs a target under autocast, and reads which autocast a call was made under."""

import contextlib
from collections.abc import Iterator

import torch

_DEVICES = ("cuda", "cpu")


def current_autocast() -> str | None:
    """Return the dtype that autocast casts to now, if it is on."""
    dtypes = (torch.get_autocast_dtype(device) for device in _DEVICES if torch.is_autocast_enabled(device))
    return next((str(dtype).removeprefix("torch.") for dtype in dtypes), None)


def turn_on(dtype: str) -> None:
    """Turn autocast on for the rest of the process. Its cache is off, since each run restores the parameters."""
    torch.set_autocast_cache_enabled(False)
    for device in _DEVICES:
        torch.set_autocast_dtype(device, getattr(torch, dtype))
        torch.set_autocast_enabled(device, device == "cpu" or torch.cuda.is_available())


@contextlib.contextmanager
def turned_off() -> Iterator[None]:
    """A backward pass runs outside autocast, as torch's documentation recommends."""
    were_on = [device for device in _DEVICES if torch.is_autocast_enabled(device)]
    for device in were_on:
        torch.set_autocast_enabled(device, False)
    try:
        yield
    finally:
        for device in were_on:
            torch.set_autocast_enabled(device, True)
