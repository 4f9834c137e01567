"""The regions around a cause that are worth trying, and names for them."""

import re
from collections.abc import Collection, Iterator

import libcst as cst

from ...model.fixing import Sort
from ...rules.catalog import RULES
from ...rules.rule import Strategy
from ..codegen.growth import Border
from ..codegen.region import Region
from ..codegen.source import dotted, is_docstring
from ..codegen.spelling import in_ascii, snake_case, unused_name
from ..context import FixContext, Place
from .writers import settings_in

LAUNCH_OR_SET_UP = tuple(rule.id for rule in RULES.values() if Strategy.WRAP in rule.strategies)
_SAYS_LITTLE = re.compile(
    r"_*(run|launch|entry|start|issue|call|forward|backward|apply|fn|func|kernel|exe|main|op|.|)_*"
)


def places_beside(place: Place, context: FixContext, rules: tuple[str, ...] | None = None) -> list[Place]:
    """Those of any cause in the same function."""
    causes = (cause for cause in context.causes if rules is None or cause.finding.rule in rules)
    places = (one for cause in causes for one in cause.places)
    return [one for one in places if one.source is place.source and one.function is place.function]


def companions(place: Place, context: FixContext) -> set[cst.BaseStatement]:
    holders = (
        node
        for one in places_beside(place, context, LAUNCH_OR_SET_UP)
        for node in (one.statement, *one.source.ancestors(one.statement))
    )
    return {node for node in holders if isinstance(node, cst.BaseStatement)}


def region_of(
    place: Place, context: FixContext, *statements: cst.BaseStatement, expression: cst.BaseExpression | None = None
) -> Region:
    culprits = {culprit for one in (place, *places_beside(place, context)) for culprit in context.culprits(one)}
    return Region(place.source, context.facts, culprits, settings_in(place.source), statements, expression)


def whole_body(place: Place, context: FixContext) -> Region | None:
    function = place.function
    if not function or not isinstance(function.body, cst.IndentedBlock) or function.asynchronous:
        return None
    return region_of(place, context, *(one for at, one in enumerate(function.body.body) if at or not is_docstring(one)))


def seeds(place: Place, context: FixContext, border: Border) -> Iterator[tuple[Region, cst.BaseStatement]]:
    """The expression, its statement, and each that encloses it. A `with` that cannot be traced either comes first."""
    source = place.source
    enclosing = [one for one in source.ancestors(place.statement) if source.function_of(one) is place.function]
    blocks = [
        one
        for one in enclosing
        if isinstance(one, cst.BaseStatement) and isinstance(source.parent(one), cst.IndentedBlock)
    ]
    broken = {one.statement for one in places_beside(place, context, LAUNCH_OR_SET_UP)}
    first: list[cst.BaseStatement] = [one for one in reversed(blocks) if isinstance(one, cst.With) and one in broken]
    first += [one for one in blocks[:1] if isinstance(one, cst.Try) and one.finalbody]
    yield from ((region_of(place, context, one), one) for one in first)
    if expression := _result_around(place, context, border):
        yield region_of(place, context, expression=expression), place.statement
    if place.function:
        yield from ((region_of(place, context, one), one) for one in (place.statement, *blocks) if one not in first)


def _result_around(place: Place, context: FixContext, border: Border) -> cst.BaseExpression | None:
    source = place.source
    for culprit in context.culprits(place)[:1]:
        for node in (culprit, *source.ancestors(culprit)):
            if isinstance(node, cst.BaseStatement | cst.Lambda) or isinstance(
                source.parent(node), cst.Expr | cst.WithItem
            ):
                break
            if isinstance(node, cst.BaseExpression) and (seen := context.facts.of(node)) and border.can_leave(seen):
                return None if isinstance(node, cst.Name) else node
    return None


def _served(call: cst.Call, region: Region) -> cst.Call:
    """The launch that a cast or the like makes an argument for."""
    argument = region.source.parent(call)
    outer = region.source.parent(argument) if isinstance(argument, cst.Arg) else None
    return (
        _served(outer, region)
        if isinstance(outer, cst.Call) and region.facts.sorts(call) & {Sort.OBJECT, Sort.ADDRESS}
        else call
    )


def name_for(region: Region, causes: Collection[cst.CSTNode], suffix: str) -> str:
    """After the last of the causes that it calls, or else after where it came from."""
    source = region.source
    calls = [node for node in region.nodes if node in causes and isinstance(node, cst.Call)]
    calls.sort(key=lambda call: (source.span(call).end.line, source.span(call).end.column))
    callee = _served(calls[-1], region).func if calls else cst.Name("_")
    words = dotted(callee.value if isinstance(callee, cst.Subscript) else callee).split(".")
    owners = [
        one.name.value for one in source.ancestors(region.parts[0]) if isinstance(one, cst.FunctionDef | cst.ClassDef)
    ]
    name = next(iter(words[-1:]), "")
    if _SAYS_LITTLE.fullmatch(name) or (region.returns and owners and not _SAYS_LITTLE.fullmatch(owners[0])):
        telling = [at for at, word in enumerate(owners) if not _SAYS_LITTLE.fullmatch(word)]
        name = "_".join(reversed(owners[: telling[0] + 1]) if telling else words)
    name = re.sub(r"_+", "_", in_ascii(snake_case(name))).removeprefix("self_")
    return unused_name(f"_{name or 'launch'}", source.names, suffix)
