"""Removes `torch.compiler.disable` once nothing under it needs it."""

import re
from collections.abc import Iterator

import libcst as cst

from ...model.report import Edit
from ..codegen.patch import Patch
from ..codegen.source import Source, dotted, each_in, last_name
from ..context import Cause, FixContext, Step
from ..reasons import Declined, Reason


def is_disable(node: cst.BaseExpression) -> bool:
    name = dotted(node.func if isinstance(node, cst.Call) else node)
    return bool(re.fullmatch(r"((torch\.)?(compiler|_?dynamo)\.)?disable", name))


def propose(cause: Cause, context: FixContext) -> Iterator[Step]:
    place = cause.places[-1]
    breaks = (other for other in context.causes if other.finding.rule != cause.finding.rule)
    if any(step.statement is place.statement for other in breaks for step in other.places[:-1]):
        raise Declined(Reason.STILL_NEEDED)
    frames = (site.disabled for site in context.sites(cause))
    found = next(filter(None, map(context.definition, frames)), None)
    names = {last_name(node) for node in place.expressions if isinstance(node, cst.Call)}
    if found and isinstance(function := found[1], cst.FunctionDef):
        names.add(function.name.value)
        if len(kept := [node for node in function.decorators if not is_disable(node.decorator)]) < len(
            function.decorators
        ):
            yield _step(cause, context, found[0], function, function.with_changes(decorators=kept), function.name.value)
    for source in context.sources_mentioning("disable"):
        for call in each_in(source.module, cst.Call):
            if is_disable(call) and call.args and not call.args[0].keyword:
                holder, inner = source.parent(call), call.args[0].value
                targets = [last_name(node.target) for node in holder.targets] if isinstance(holder, cst.Assign) else []
                if names.intersection([*targets, last_name(inner)]) or call in place.expressions:
                    is_idle = isinstance(holder, cst.Assign) and holder.targets[0].target.deep_equals(inner)
                    old = source.parent(holder) if is_idle else call
                    yield _step(cause, context, source, old, [] if is_idle else inner, source.code(inner))


def _step(
    cause: Cause, context: FixContext, source: Source, old: cst.CSTNode, new: cst.CSTNode | list[cst.CSTNode], name: str
) -> Step:
    patch = Patch(source)
    patch.replace(old, new)
    return Step(
        context.draft.patched(patch), Edit(f"Removed `torch.compiler.disable` from `{name}`.", (cause.finding.rule,))
    )
