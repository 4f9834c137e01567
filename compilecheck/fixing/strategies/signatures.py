"""Corrects an existing op's signatures: an `int` in its schema that has to be symbolic, and its fake's defaults."""

import re
from collections.abc import Iterator

import libcst as cst

from ...model.events import LimitReached, Recompiled
from ...model.report import Edit
from ..codegen.patch import Patch
from ..codegen.source import each_in
from ..codegen.spelling import listed
from ..context import Cause, FixContext, Step
from ..reasons import Declined, Reason
from .registrations import calls_naming, with_new_cache_key


def propose_symbolic(cause: Cause, context: FixContext) -> Iterator[Step]:
    guards = (event.guard for event in context.events if isinstance(event, Recompiled | LimitReached))
    specialized = (guard.specialized_by for guard in guards if guard and guard.specialized_by)
    if not (found := next((use for use in specialized if use.op == cause.finding.op and not use.is_float), None)):
        return
    declaration = re.compile(rf"\bint(?=[\[\]\d?]*\s+{re.escape(found.parameter)}\b)")
    edit = Edit(f"Declared `{found.parameter}` of `{found.op}` as a `SymInt`.", (cause.finding.rule,))
    for source, registration in calls_naming(found.op, context):
        patch = Patch(source)
        for text in each_in(registration, cst.SimpleString):
            if declaration.search(text.value):
                patch.replace(text, text.with_changes(value=declaration.sub("SymInt", text.value)))
        if patch.has_changes:
            yield with_new_cache_key(Step(context.draft.patched(patch), edit), found.op, context)


def propose_defaults(cause: Cause, context: FixContext) -> Iterator[Step]:
    if not (op := next((site.op for site in context.sites(cause) if site.op and site.op.missing_defaults), None)):
        return
    if not (fake := context.definition(op.fake)):
        raise Declined(Reason.FAKE_NOT_EDITABLE, op=op.name)
    (source, statement), defaults = fake, dict(op.missing_defaults)
    function = statement if isinstance(statement, cst.FunctionDef) else next(iter(each_in(statement, cst.Lambda)), None)
    patch = Patch(source)
    for parameter in each_in(function.params, cst.Param) if function else ():
        if parameter.name.value in defaults:
            space = cst.SimpleWhitespace(" " if parameter.annotation else "")
            default = cst.parse_expression(defaults[parameter.name.value])
            patch.replace(parameter, parameter.with_changes(equal=cst.AssignEqual(space, space), default=default))
    if patch.has_changes:
        edit = Edit(
            f"Gave the fake of `{op.name}` the op's default for {listed(list(defaults))}.", (cause.finding.rule,)
        )
        yield Step(context.draft.patched(patch), edit)
