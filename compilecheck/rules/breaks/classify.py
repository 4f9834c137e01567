"""Decides which rule a graph break falls under, from its structure alone."""

from collections.abc import Iterable

from ...model.breaks import ErrorKind, Role, TraceStart
from . import (
    buffer_packing,
    compiler_disable,
    ctypes_,
    data_dependent,
    data_pointer,
    file_io,
    lock,
    missing_fake,
    native_call,
    needs_gpu,
    other_break,
    registration,
    side_effect,
    source_inspection,
    subprocess_,
    training,
)
from .kind import BreakKind
from .site import Site, is_standard

KINDS = tuple(
    module.KIND
    for module in (
        subprocess_, ctypes_, buffer_packing, source_inspection, lock, native_call, data_pointer, file_io,
        compiler_disable, data_dependent, side_effect, missing_fake, other_break, needs_gpu,
    )
)  # fmt: skip
_BY_CALL = {name: kind for kind in KINDS for name in kind.calls}
_BY_OPERAND = {name: kind for kind in KINDS for name in kind.handles}
_PUBLIC_NAMES = {"posix": "os", "nt": "os", "posixpath": "os.path", "ntpath": "os.path", "genericpath": "os.path"}

_BREAKS_WHATEVER_THE_ARGUMENTS = (
    subprocess_.KIND,
    ctypes_.KIND,
    side_effect.KIND,
    native_call.KIND,
    needs_gpu.KIND,
)
_TRACEABLE_ONLY_IF_MADE_IN_TRACE = (
    "builtins.generator", "builtins.map", "builtins.zip", "builtins.filter", "builtins.enumerate",
    "builtins.reversed", "builtins.bytearray", "builtins.bytes", "builtins.dict_",
    "itertools.", "re.Match", "contextlib.", "torch.",
)  # fmt: skip


def classify(site: Site) -> BreakKind:
    """Return the outermost kind that fits: `subprocess.run` is a process, even if Dynamo stops at a lock inside it."""
    if site.found.error_kind is ErrorKind.NOT_ADAPTABLE:
        return other_break.KIND
    return (
        _first_match(site, needs_gpu.KIND, *training.KINDS, registration.KIND, compiler_disable.KIND)
        or by_name(site.names_called, _BY_CALL)
        or (data_dependent.KIND if data_dependent.is_certain(site) else None)
        or _first_match(site, file_io.KIND, buffer_packing.KIND, native_call.KIND)
        or by_name(site.names_handled, _BY_OPERAND)
        or _first_match(site, data_pointer.KIND, missing_fake.KIND, data_dependent.KIND)
        or other_break.KIND
    )


def is_trustworthy(site: Site, kind: BreakKind) -> bool:
    """Return False for a graph break that may exist only because of where the trace began or resumed."""
    found = site.found
    if found.trace_start is TraceStart.ENTRY:
        return True
    if found.trace_start is TraceStart.RESUMED:
        if kind is other_break.KIND and found.error_kind is ErrorKind.EXCEPTION:
            return False  # whoever catches it is outside the resumed part
        return not _uses_carried_over_object(site)
    if kind is native_call.KIND and site.callee and (is_standard(site.callee.name) or site.library == "numpy"):
        return False  # Dynamo handles many of these when their arguments are known
    if kind is other_break.KIND or _uses_carried_over_object(site):
        return False
    if kind in _BREAKS_WHATEVER_THE_ARGUMENTS:
        return True
    # With real values a number from `.item()` is a constant, so only stepping over can show these two.
    needs_earlier_values = kind in (data_dependent.KIND, data_pointer.KIND)
    return (found.statement_breaks or needs_earlier_values) and not site.involves(Role.PLACEHOLDER)


def _uses_carried_over_object(site: Site) -> bool:
    """Return whether a resumed trace uses an object, such as an iterator, that Dynamo follows only if it made it."""
    callee = site.callee
    if callee and not callee.carried:
        is_generic = callee.name.startswith("builtins.") and not by_name([callee.name], _BY_CALL)
        if not is_generic:
            return False  # the callee is what breaks
    values = (callee, *site.found.operation.operands)
    names = [value.name for value in values if value and value.carried and value.role is Role.OBJECT]
    return any(name.startswith(_TRACEABLE_ONLY_IF_MADE_IN_TRACE) or "iterator" in name for name in names)


def _first_match(site: Site, *kinds: BreakKind) -> BreakKind | None:
    return next((kind for kind in kinds if kind.matches(site)), None)


def by_name(names: Iterable[str], table: dict[str, BreakKind]) -> BreakKind | None:
    """Return the kind of the first name that the table covers, using the longest entry that matches."""
    for name in names:
        module, *parts = name.split(".")
        parts = [*_PUBLIC_NAMES.get(module, module).split("."), *parts]
        for length in range(len(parts), 0, -1):
            if kind := table.get(".".join(parts[:length])):
                return kind
    return None
