"""Makes compiled calls skip logging and timing."""

import itertools
import re
from collections.abc import Iterator, Sequence

import libcst as cst

from ...model.fixing import Sort
from ...model.report import Edit
from ..codegen.patch import Patch
from ..codegen.region import Region
from ..codegen.source import each_in, last_name
from ..context import Cause, FixContext, Place, Step
from ..reasons import Declined, Reason
from . import regions
from .writers import MUTATORS

_LOGS = re.compile(r"(debug|info|warn|warning|error|exception|critical|log|print|write)(_once)?$")
_REMARK = "# Changes behaviour: compiled calls skip this."


def propose(cause: Cause, context: FixContext) -> Iterator[Step]:
    """Yield a step that skips all effects of this rule at once, and then one that skips only this cause."""
    rule = cause.finding.rule
    others = [other for other in context.causes if other.finding.rule == rule and not other.finding.boundary]
    own: dict[cst.BaseStatement, Place] = {}
    with context.attempt():
        own = _skipped(cause, context)
    if not own:
        return
    together = dict(own)
    for other in others:
        with context.attempt():
            together |= _skipped(other, context)
    for skipped in (together, own) if len(together) > len(own) else (own,):
        functions = dict.fromkeys(f"`{place.location.function}`" for place in skipped.values())
        edit = Edit(
            f"Put the logging or timing in {', '.join(functions)} under `is_compiling()`.",
            (cause.finding.rule,),
            changes_behaviour="Compiled calls skip it. Uncompiled calls are as they were.",
        )
        yield Step(context.draft.patched(*_patches(skipped)), edit)


def _skipped(cause: Cause, context: FixContext) -> dict[cst.BaseStatement, Place]:
    """Return the statements to skip: the cause's own, and each that uses what it measured."""
    place = cause.places[-1]
    source, statement = place.source, place.statement
    if cause.finding.library and not any(_LOGS.match(last_name(node)) for node in context.break_nodes(place)):
        raise Declined(Reason.INSIDE_LIBRARY, library=cause.finding.library)
    members = [statement]
    for member in members:  # grows as it goes
        region = regions.region_of(place, context, member)
        _require_idle(region, member)
        for name in region.reads_outside:
            user = source.statement_at(source.span(name).start.line)
            if user and not any(source.is_within(user, known) for known in members):
                members.append(user)
    return {member: place for member in members if not any(other in source.ancestors(member) for other in members)}


def _require_idle(region: Region, statement: cst.BaseStatement) -> None:
    tensors = [name for name in region.assigned if (seen := region.seen(name)) and Sort.TENSOR in seen.sorts]
    is_guarding = isinstance(statement, cst.With | cst.For | cst.While) and region.operations
    leaves = bool(region.returns or each_in(statement, cst.Yield))
    if leaves or _fills_a_variable(region) or tensors or is_guarding or not region.function:
        raise Declined(Reason.AFFECTS_RESULT)


def _fills_a_variable(region: Region) -> bool:
    """Return whether the region stores into a local container, as an autotuner does with its timings."""
    source, function = region.source, region.function
    stores = [node.value for node in each_in(region.parts[0], cst.Subscript) if source.is_assigned(node)]
    stores += (node.value for node in each_in(region.parts[0], cst.Attribute) if node.attr.value in MUTATORS)
    own = region.assigns(function.body) if function else []
    return any(isinstance(store, cst.Name) and store.value in own for store in stores)


def _patches(skipped: dict[cst.BaseStatement, Place]) -> list[Patch]:
    patches = {place.source: Patch(place.source) for place in skipped.values()}
    blocks = {place.source.parent(statement): (statement, place.source) for statement, place in skipped.items()}
    for statement, source in blocks.values():
        patches[source].need("torch")
        for is_skipped, group in itertools.groupby(source.block_of(statement), skipped.__contains__):
            run = list(group) if is_skipped else []
            for member in run:
                patches[source].replace(member, _unless_compiling(run) if member is run[0] else [])
    return list(patches.values())


def _unless_compiling(run: Sequence[cst.BaseStatement]) -> cst.If:
    remark = cst.EmptyLine(comment=cst.Comment(_REMARK))
    return cst.If(
        cst.parse_expression("not torch.compiler.is_compiling()"),
        cst.IndentedBlock([run[0].with_changes(leading_lines=[remark]), *run[1:]]),
        leading_lines=getattr(run[0], "leading_lines", ()),
    )
