"""Grows a statement or expression into the smallest region whose inputs and outputs are all allowed."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import libcst as cst

from ...model.fixing import Evaluated, Sort
from ..reasons import Declined, Reason
from .region import Region, is_stream_or_address, returns_in
from .source import each_in, only_statement


@dataclass(frozen=True)
class Constraints:
    can_enter: Callable[[Evaluated], bool]
    can_leave: Callable[[Evaluated], bool]
    related: Collection[cst.BaseStatement] = ()
    """These statements hold other causes. They join the region when they lie next to it."""


def what_is(seen: Evaluated | None) -> str:
    if seen is None:
        return "never set in the example calls"
    if Sort.OBJECT in seen.sorts and seen.class_name:
        return f"a `{seen.class_name}`"
    sorts: list[Sort] = [sort for sort in (*seen.item_sorts, *seen.sorts) if sort is not Sort.NONE] or [Sort.NONE]
    odd = next((sort for sort in sorts if " " in sort.value), None)
    return odd.value if odd else "a tensor" if Sort.TENSOR in sorts else f"of type {sorts[0].value}"


def grown(seed: Region, anchor: cst.BaseStatement, constraints: Constraints) -> Region:
    """Return the seed, grown until it meets the constraints. Only the block of `anchor`, its statement, can join."""
    region, block = seed, seed.source.block_of(anchor)
    while joining := next(filter(None, _Growth(region, anchor, block, constraints).candidates()), None):
        if region.expression and block.index(joining) >= block.index(anchor):
            raise Declined(Reason.RESULT_USED_BESIDE)
        members = sorted((*region.statements, joining), key=block.index)
        region = dataclasses.replace(region, statements=tuple(members))
    _require_movable(region)
    return region


class _Growth:
    def __init__(
        self, region: Region, anchor: cst.BaseStatement, block: list[cst.BaseStatement], constraints: Constraints
    ):
        self._region, self._block, self._constraints, self._source = region, block, constraints, region.source
        places = [block.index(statement) for statement in (*region.statements, anchor)]
        self._first, self._last = min(places), max(places)
        self._others = [statement for statement in block if statement not in region.statements]

    def candidates(self) -> Iterator[cst.BaseStatement | None]:
        region = self._region
        yield from (self._definer(name, mentions) for name, mentions in region.inputs.items())
        yield from map(self._user, region.outputs)
        between = (statement for statement in self._block[self._first : self._last] if statement in self._others)
        yield from filter(self._is_in_the_way, between)
        beside = (self._first - 1, *(() if region.expression else (self._last + 1,)))
        yield from filter(self._is_related, (self._block[at] for at in beside if 0 <= at < len(self._block)))

    def _definer(self, name: str, mentions: list[cst.Name]) -> cst.BaseStatement | None:
        region, seen = self._region, self._region.seen(name, mentions)
        line = self._source.span(mentions[0]).start.line
        above = (other for other in self._others if self._source.span(other).end.line < line)
        earlier = [other for other in above if name in region.assigns(other)]
        is_data = seen is not None and seen.has_tensors
        must_follow = (
            earlier
            and not is_data
            and is_stream_or_address(self._source.code(only_statement(earlier[-1]) or earlier[-1]))
        )
        if seen is None or not self._constraints.can_enter(seen) or must_follow:
            if not earlier:
                raise Declined(Reason.ARGUMENT_TYPE, name=name, kind=what_is(seen))
            return earlier[-1]
        if Sort.TENSOR in seen.sorts:  # the caller goes on allocating, so that Dynamo traces and guards the sizes
            return None
        if len(earlier) != 1 or not isinstance(assignment := only_statement(earlier[0]), cst.Assign):
            return None
        wider = self._with(earlier[0])
        is_drawn = re.search("rand|seed", self._source.code(assignment))  # two calls of an op may be merged
        return earlier[0] if self._adds_nothing(wider) and not is_drawn else None

    def _user(self, name: str) -> cst.BaseStatement | None:
        readers = [mention for mention in self._region.reads_outside if mention.value == name]
        seen = self._region.seen(name, readers)
        if seen and self._constraints.can_leave(seen) and not self._region.expression and not self._region.returns:
            return None
        for statement in self._others:
            if self._block.index(statement) > self._first and self._source.is_within(readers[0], statement):
                return statement
        raise Declined(Reason.RESULT_TYPE, kind=what_is(seen))

    def _is_in_the_way(self, statement: cst.BaseStatement) -> bool:
        """Return whether it is unsafe for the region's statements to move past this one, down to the region's last."""
        region, at = self._region, self._block.index(statement)
        above = [member for member in region.statements if self._block.index(member) < at]
        if not all(isinstance(only_statement(member), cst.Assign | cst.Import | cst.ImportFrom) for member in above):
            return True
        mentioned = {name.value for member in above for name in region.variables(member)}
        assigned = {name for member in above for name in region.assigns(member)}
        reads = {name.value for name in region.reads(statement)}
        is_effect = not isinstance(only_statement(statement), cst.Assign)
        return bool(mentioned & set(region.assigns(statement)) or reads & (mentioned if is_effect else assigned))

    def _is_related(self, statement: cst.BaseStatement) -> bool:
        if isinstance(final := only_statement(statement), cst.Return) and final.value:
            return bool(self._region.outputs) and self._source.code(final.value) == ", ".join(self._region.outputs)
        leaves = any(returns_in(cst.IndentedBlock([statement])))
        return statement in self._constraints.related and not leaves and self._adds_nothing(self._with(statement))

    def _with(self, statement: cst.BaseStatement) -> Region:
        members = sorted((*self._region.statements, statement), key=self._block.index)
        return dataclasses.replace(self._region, statements=tuple(members))

    def _adds_nothing(self, wider: Region) -> bool:
        """Return whether the wider region has no further result to return, and hides no further torch op."""
        tensors = [name for name in wider.assigned if (seen := wider.seen(name)) and Sort.TENSOR in seen.sorts]
        region = self._region
        is_new = set(wider.outputs) - set(region.outputs) or set(tensors) - set(region.assigned)
        return not is_new and len(wider.operations) <= len(region.operations)


def _require_movable(region: Region) -> None:
    source, function = region.source, region.function
    for node in region.nodes:
        if isinstance(node, cst.Yield | cst.Await | cst.Nonlocal):
            raise Declined(Reason.CANNOT_MOVE, code=type(node).__name__.lower())
        if isinstance(node, cst.Break | cst.Continue):
            loop = next(ancestor for ancestor in source.ancestors(node) if isinstance(ancestor, cst.For | cst.While))
            if loop not in region.nodes:
                raise Declined(Reason.CANNOT_MOVE, code=type(node).__name__.lower())
        if isinstance(node, cst.Name) and re.fullmatch(r"super|locals|__class__|__.*[^_]_?", node.value):
            raise Declined(Reason.CANNOT_MOVE, code=node.value)
    declarations = each_in(function, cst.Nonlocal) if function else ()
    shared = (item.name.value for statement in declarations for item in statement.names)
    if name := next((name for name in shared if name in region.assigned), None):
        raise Declined(Reason.CANNOT_MOVE, code=name)
    if region.returns:
        ends_function = function and region.statements[-1] is function.body.body[-1]
        if region.expression or not (ends_function or _always_returns(region.statements[-1])):
            raise Declined(Reason.RETURNS_EARLY)


def _always_returns(statement: cst.CSTNode) -> bool:
    if isinstance(statement, cst.With) or (isinstance(statement, cst.Try) and not statement.handlers):
        return _always_returns(statement.body.body[-1])
    return isinstance(only_statement(statement) or statement, cst.Return)
