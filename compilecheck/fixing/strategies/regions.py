"""Chooses the regions around a cause that are worth trying, and names them."""

import re
from collections.abc import Collection, Iterator

import libcst as cst

from ...model.fixing import Sort
from ...rules.catalog import RULES
from ...rules.rule import Strategy
from ..codegen.growth import Constraints
from ..codegen.region import Region
from ..codegen.source import dotted, is_docstring
from ..codegen.spelling import in_ascii, snake_case, unused_name
from ..context import FixContext, Place
from .writers import settings_in

LAUNCH_OR_SET_UP = tuple(rule.id for rule in RULES.values() if Strategy.WRAP in rule.strategies)
_VAGUE_NAME = re.compile(
    r"_*(run|launch|entry|start|issue|call|forward|backward|apply|fn|func|kernel|exe|main|op|.|)_*"
)


def places_beside(place: Place, context: FixContext, rules: tuple[str, ...] | None = None) -> list[Place]:
    """Return the places of all causes that lie in the same function as this place."""
    causes = (cause for cause in context.causes if rules is None or cause.finding.rule in rules)
    places = (other for cause in causes for other in cause.places)
    return [other for other in places if other.source is place.source and other.function is place.function]


def related_statements(place: Place, context: FixContext) -> set[cst.BaseStatement]:
    holders = (
        node
        for other in places_beside(place, context, LAUNCH_OR_SET_UP)
        for node in (other.statement, *other.source.ancestors(other.statement))
    )
    return {node for node in holders if isinstance(node, cst.BaseStatement)}


def region_of(
    place: Place, context: FixContext, *statements: cst.BaseStatement, expression: cst.BaseExpression | None = None
) -> Region:
    break_nodes = {node for other in (place, *places_beside(place, context)) for node in context.break_nodes(other)}
    return Region(place.source, context.facts, break_nodes, settings_in(place.source), statements, expression)


def whole_body(place: Place, context: FixContext) -> Region | None:
    function = place.function
    if not function or not isinstance(function.body, cst.IndentedBlock) or function.asynchronous:
        return None
    body = (line for at, line in enumerate(function.body.body) if at or not is_docstring(line))
    return region_of(place, context, *body)


def seeds(place: Place, context: FixContext, constraints: Constraints) -> Iterator[tuple[Region, cst.BaseStatement]]:
    """Yield regions to grow: the expression, its statement, then each around it. An untraceable `with` comes first."""
    source = place.source
    enclosing = [node for node in source.ancestors(place.statement) if source.function_of(node) is place.function]
    blocks = [
        node
        for node in enclosing
        if isinstance(node, cst.BaseStatement) and isinstance(source.parent(node), cst.IndentedBlock)
    ]
    broken = {other.statement for other in places_beside(place, context, LAUNCH_OR_SET_UP)}
    first: list[cst.BaseStatement] = [node for node in blocks[::-1] if isinstance(node, cst.With) and node in broken]
    first += [block for block in blocks[:1] if isinstance(block, cst.Try) and block.finalbody]
    yield from ((region_of(place, context, block), block) for block in first)
    if expression := _result_around(place, context, constraints):
        yield region_of(place, context, expression=expression), place.statement
    if place.function:
        yield from ((region_of(place, context, node), node) for node in (place.statement, *blocks) if node not in first)


def _result_around(place: Place, context: FixContext, constraints: Constraints) -> cst.BaseExpression | None:
    source = place.source
    for break_node in context.break_nodes(place)[:1]:
        for node in (break_node, *source.ancestors(break_node)):
            if isinstance(node, cst.BaseStatement | cst.Lambda) or isinstance(
                source.parent(node), cst.Expr | cst.WithItem
            ):
                break
            seen = context.facts.of(node)
            if isinstance(node, cst.BaseExpression) and seen and constraints.can_leave(seen):
                return None if isinstance(node, cst.Name) else node
    return None


def _outer_launch(call: cst.Call, region: Region) -> cst.Call:
    """Return the launch for which this call, such as a cast, makes an argument, or else the call itself."""
    argument = region.source.parent(call)
    outer = region.source.parent(argument) if isinstance(argument, cst.Arg) else None
    if isinstance(outer, cst.Call) and region.facts.sorts(call) & {Sort.OBJECT, Sort.ADDRESS}:
        return _outer_launch(outer, region)
    return call


def name_for(region: Region, causes: Collection[cst.CSTNode], suffix: str) -> str:
    """Name the region after the last of the causes that it calls, or else after the function that it came from."""
    source = region.source
    calls = [node for node in region.nodes if node in causes and isinstance(node, cst.Call)]
    calls.sort(key=lambda call: (source.span(call).end.line, source.span(call).end.column))
    callee = _outer_launch(calls[-1], region).func if calls else cst.Name("_")
    words = dotted(callee.value if isinstance(callee, cst.Subscript) else callee).split(".")
    ancestors = source.ancestors(region.parts[0])
    owners = [node.name.value for node in ancestors if isinstance(node, cst.FunctionDef | cst.ClassDef)]
    name = next(iter(words[-1:]), "")
    if _VAGUE_NAME.fullmatch(name) or (region.returns and owners and not _VAGUE_NAME.fullmatch(owners[0])):
        telling = [at for at, word in enumerate(owners) if not _VAGUE_NAME.fullmatch(word)]
        name = "_".join(reversed(owners[: telling[0] + 1]) if telling else words)
    name = re.sub(r"_+", "_", in_ascii(snake_case(name))).removeprefix("self_")
    return unused_name(f"_{name or 'launch'}", source.names, suffix)
