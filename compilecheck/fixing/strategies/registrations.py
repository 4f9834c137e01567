"""Finds and edits the calls that register an existing op."""

import dataclasses
import hashlib
import re
from collections.abc import Iterator, Sequence

import libcst as cst

from ...model.report import Finding
from ..codegen.patch import Patch, statements
from ..codegen.source import Source, dotted, each_in, only_statement, walk
from ..codegen.spelling import string
from ..context import Cause, FixContext, Step
from ..draft import Draft
from ..reasons import Declined, Reason

TORCH_CUSTOM_OP = "torch.library.custom_op"
_TAG = "torch.compiler.config.cache_key_tag"


def op_of(cause: Cause, context: FixContext) -> str:
    called = (site.op.name for site in context.sites(cause) if site.op)
    if name := next(called, None) or cause.finding.op:
        return name
    raise Declined(Reason.UNKNOWN)


def calls_naming(op: str, context: FixContext) -> Iterator[tuple[Source, cst.Call]]:
    for source in context.sources_mentioning(op.partition("::")[2]):
        yield from ((source, call) for call in calls_in(source, op))


def calls_in(source: Source, op: str) -> Iterator[cst.Call]:
    """Yield the calls with a string that is the op's name or its schema, with or without the namespace."""
    pattern = re.compile(rf"""(::|["']){re.escape(op.partition("::")[2])}(["']|\()""")
    for call in each_in(source.module, cst.Call):
        if any(isinstance(arg.value, cst.BaseString) and pattern.search(source.code(arg.value)) for arg in call.args):
            yield call


def registration_of(op: str, finding: Finding, context: FixContext) -> tuple[Source, cst.Call] | None:
    """Return the op's `custom_op` call: the decorator on its function, or else a call that names the op."""
    candidates = list(calls_naming(op, context))
    for place in context.cause(finding).places[-1:]:
        decorators = place.statement.decorators if isinstance(place.statement, cst.FunctionDef) else ()
        candidates[:0] = ((place.source, node.decorator) for node in decorators if isinstance(node.decorator, cst.Call))
    matches = ((source, call) for source, call in candidates if imported_as(call.func, source) == TORCH_CUSTOM_OP)
    return next(matches, None)


def switched(draft: Draft, source: Source, calls: Sequence[cst.Call]) -> Draft:
    patch = Patch(source)
    patch.need("compilecheck")
    for call in calls:
        patch.replace(call.func, cst.parse_expression("compilecheck.custom_op"))
    draft = draft.patched(patch)
    for name in {dotted(call.func).partition(".")[0] for call in calls}:
        if (tidy := _without_unused_import(name, draft.source(source.path))).has_changes:
            draft = draft.patched(tidy)
    return draft


def _aliases(source: Source) -> Iterator[tuple[cst.ImportAlias, cst.Import | cst.ImportFrom, str, str]]:
    """Yield each import alias with its statement, the name that it binds, and what that name stands for."""
    for statement in (node for node in walk(source.module) if isinstance(node, cst.Import | cst.ImportFrom)):
        origin = f"{dotted(statement.module or statement)}." if isinstance(statement, cst.ImportFrom) else ""
        for alias in () if isinstance(statement.names, cst.ImportStar) else statement.names:
            if origin or alias.evaluated_alias:
                yield alias, statement, alias.evaluated_alias or alias.evaluated_name, origin + alias.evaluated_name


def imported_as(callee: cst.BaseExpression, source: Source) -> str:
    first, dot, rest = dotted(callee).partition(".")
    return next((meaning for _, _, name, meaning in _aliases(source) if name == first), first) + dot + rest


def _without_unused_import(unused: str, source: Source) -> Patch:
    patch = Patch(source)
    imports = [(alias, statement) for alias, statement, name, _ in _aliases(source) if name == unused]
    mentions = (name for name in each_in(source.module, cst.Name) if name.value == unused and source.is_read(name))
    if len(imports) != 1 or not all(source.is_within(mention, imports[0][1]) for mention in mentions):
        return patch
    (alias, statement), line = imports[0], source.parent(imports[0][1])
    assert not isinstance(statement.names, cst.ImportStar)
    if others := [other for other in statement.names if other is not alias]:
        others[-1] = others[-1].with_changes(comma=statement.names[-1].comma)
        patch.replace(statement, statement.with_changes(names=others))
    elif line in source.module.body and only_statement(line) and "#" not in source.code(line):
        patch.replace(line, ())
    return patch


def with_new_cache_key(step: Step, op: str, context: FixContext) -> Step:
    """Return the step, with a further edit if the op's graphs would otherwise keep their keys."""
    draft = step.draft
    paths = [path for path in draft.edited if draft.content(path) != context.draft.content(path)]
    registrations = [(source, call) for source in map(draft.source, paths) for call in calls_in(source, op)]
    makers = {imported_as(call.func, source): (source, call) for source, call in registrations}
    if makers.keys() & {"compilecheck.custom_op", "compilecheck.jit_op"}:
        return step
    if TORCH_CUSTOM_OP in makers and not context.plain:
        source, call = makers[TORCH_CUSTOM_OP]
        draft = switched(draft, source, [call])
        note = "It is now a `compilecheck.custom_op`, so that torch's caches do not serve a graph from before."
    else:
        draft = draft.patched(_tagging(draft.source(paths[0]), op))
        note = "The new `cache_key_tag` keeps torch's caches from serving a graph from before."
    return dataclasses.replace(step, draft=draft, edit=dataclasses.replace(step.edit, notes=(*step.edit.notes, note)))


def _tagging(source: Source, op: str) -> Patch:
    patch = Patch(source)
    patch.need("torch")
    tag = string(f" {op}={hashlib.sha256(source.module.bytes).hexdigest()[:8]}", source)
    for line in each_in(source.module, cst.AugAssign):
        if dotted(line.target) == _TAG and f" {op}=" in source.code(line.value):
            patch.replace(line.value, cst.parse_expression(tag))
            return patch
    anchor = next(iter([*calls_in(source, op), *each_in(source.module, cst.FunctionDef)]))
    patch.define_before(anchor, statements(f"# torch's caches know an op only by its name.\n{_TAG} += {tag}"))
    return patch
