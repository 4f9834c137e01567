"""Lists what is known of torch's releases, for use when there is no metadata to read."""

from typing import NamedTuple

from packaging.version import Version

from ...environment.builds import series

Series = tuple[int, int]


class Release(NamedTuple):
    tritons: tuple[str, ...]
    """Each patch release of torch pins the triton at its index here."""
    newest_python: Series


# From the metadata and sources of the Linux x86_64 wheels.
RELEASES = {
    (2, 4): Release(("3.0.0",), (3, 12)),
    (2, 5): Release(("3.1.0",), (3, 12)),
    (2, 6): Release(("3.2.0",), (3, 13)),
    (2, 7): Release(("3.3.0", "3.3.1"), (3, 13)),
    (2, 8): Release(("3.4.0",), (3, 13)),
    (2, 9): Release(("3.5.0", "3.5.1"), (3, 13)),
    (2, 10): Release(("3.6.0",), (3, 14)),
    (2, 11): Release(("3.6.0",), (3, 14)),
    (2, 12): Release(("3.7.0", "3.7.1"), (3, 14)),
    (2, 13): Release(("3.7.1",), (3, 14)),
    (2, 14): Release(("3.8.*",), (3, 14)),
    (2, 15): Release(("3.9.*",), (3, 15)),
    (2, 16): Release(("3.9.*",), (3, 15)),
}
LAST_TO_REFUSE_FREE_THREADING = (2, 7)
OLDEST_FREE_THREADED_PYTHON = Version("3.13.3")
FIRST_WITH_SHORT_PROVIDER_NAMES = (2, 10)
"""`pytorch-triton-rocm` became `triton-rocm`, and likewise for XPU."""


class Conflict(NamedTuple):
    """These ranges of torch and triton releases are known to fail together."""

    torch: tuple[Series, Series]
    triton: tuple[Series, Series]
    error: str
    on_every_device: bool


_ANY_LATER = (999, 0)
_CONFLICTS = (
    Conflict(((2, 4), (2, 8)), ((3, 5), _ANY_LATER), "cannot import name 'triton_key'", True),
    Conflict(((2, 4), (2, 8)), ((2, 3), (2, 3)), "cannot import name 'triton_key'", True),
    Conflict(((2, 6), (2, 6)), ((3, 3), _ANY_LATER), "cannot import name 'AttrsDescriptor'", True),
    Conflict(((2, 5), (2, 5)), ((3, 2), (3, 2)), "must be called with a dataclass type or instance", True),
    Conflict(((2, 7), (2, 7)), ((3, 4), _ANY_LATER), "'CompiledKernel' has no attribute 'launch_enter_hook'", False),
    Conflict(((2, 9), (2, 9)), ((3, 6), _ANY_LATER), "'KernelMetadata' object has no attribute 'cluster_dims'", False),
)


def triton_for(torch: Version) -> str | None:
    release = RELEASES.get(series(torch))
    return release.tritons[min(torch.micro, len(release.tritons) - 1)] if release else None


def known_conflict(torch: Version, triton: Version) -> Conflict | None:
    for known in _CONFLICTS:
        if known.torch[0] <= series(torch) <= known.torch[1] and known.triton[0] <= series(triton) <= known.triton[1]:
            return known
    return None
