"""Finds out whether code reads state that other code in its file changes."""

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence

import libcst as cst

from ..codegen.region import METADATA
from ..codegen.source import Source, each_in, last_name, walk
from ..context import Place

MUTATORS = ("append", "extend", "insert", "update", "pop", "clear", "add", "remove", "setdefault")


def changeable_state(places: Sequence[Place]) -> str | None:
    """Return a global or an attribute that these functions read, and that a function can write after set-up."""
    read = {name for place in places for name in _read(place.source, place.function or place.statement)}
    own = {place.function for place in places}
    return min(read & {name for place in places for name in settings_in(place.source, own)}, default=None)


def writer_of(memory: str, sources: Iterable[Source]) -> str | None:
    """Return the name of a function that may write the tensor or array with this variable or attribute name."""
    for source in sources:
        for node in walk(source.module):
            is_mention = isinstance(node, cst.Name | cst.Attribute) and last_name(node) == memory
            function = source.function_of(node) if is_mention and source.is_read(node) else None
            if function and not _only_sets_up(source, function) and not _is_only_read(source, node):
                return function.name.value
    return None


def _is_only_read(source: Source, node: cst.CSTNode) -> bool:
    """Return whether this use only reads. Any other, such as a slice or an argument, could lead to a write."""
    parent = source.parent(node)
    if isinstance(parent, cst.Attribute):
        return parent.attr.value in (*METADATA, "data_ptr", "ctypes", "nbytes")
    return isinstance(parent, cst.BinaryOperation | cst.UnaryOperation | cst.Comparison | cst.ComparisonTarget)


def settings_in(source: Source, but_for: Collection[object] = ()) -> set[str]:
    return {name for function, names in _writers(source).items() if function not in but_for for name in names}


@functools.lru_cache(16)
def _writers(source: Source) -> dict[cst.FunctionDef, set[str]]:
    written = {function: set(_written(source, function)) - {""} for function in each_in(source.module, cst.FunctionDef)}
    return {function: names for function, names in written.items() if names and not _only_sets_up(source, function)}


def _read(source: Source, code: cst.CSTNode) -> Iterator[str]:
    for node in walk(code):
        is_state = isinstance(node, cst.Attribute) or (isinstance(node, cst.Name) and not source.home_of(node))
        if is_state and source.is_read(node):
            yield last_name(node)


def _written(source: Source, function: cst.FunctionDef) -> Iterator[str]:
    for node in walk(function.body):
        if isinstance(node, cst.Global):
            yield from (item.name.value for item in node.names)
        elif isinstance(node, cst.Attribute | cst.Subscript) and source.is_assigned(node):
            yield last_name(node.value if isinstance(node, cst.Subscript) else node)
        elif isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute) and last_name(node) in MUTATORS:
            yield last_name(node.func.value)


def _only_sets_up(source: Source, function: cst.FunctionDef) -> bool:
    function = next(
        (node for node in reversed([*source.ancestors(function)]) if isinstance(node, cst.FunctionDef)), function
    )
    name = function.name
    if name.value in ("__init__", "__post_init__"):
        return True
    uses = [node for node in each_in(source.module, cst.Name) if node.value == name.value and node is not name]
    callers = ((use, source.function_of(use)) for use in uses)
    return bool(uses) and not any(caller and source.is_within(use, caller.body) for use, caller in callers)
