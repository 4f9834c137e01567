"""Works out which of a package's kernels a survey has not seen."""

from collections.abc import Sequence

from ...model.events import Defined


def never_called(defined: Sequence[Defined], reached: set[str], seen: set[str]) -> tuple[str, ...]:
    """Return the kernels that never ran. `reached` has each function that did, and `seen` those that are kernels."""
    by_target = {entry.target: entry for entry in defined}
    launchers = {entry.target for entry in defined if entry.launches and not entry.kind}
    # A function that only passes addresses on is part of its callers, and those are the kernels.
    helpers = {name for name in launchers - seen if name in reached or _is_private(name)}
    kernels = {entry.target for entry in defined if entry.launches or helpers.intersection(entry.uses)} | seen
    parts = [used for kernel in kernels & by_target.keys() for used in by_target[kernel].uses if used != kernel]
    inner: set[str] = set()
    for part in parts:  # it grows as it goes
        if part not in inner and part in by_target and not by_target[part].kind:
            inner.add(part)
            parts += by_target[part].uses
    return tuple(sorted(kernels - inner - reached - seen))


def _is_private(target: str) -> bool:
    return target.rpartition(":")[2].rpartition(".")[2].startswith("_")
