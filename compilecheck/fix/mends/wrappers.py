"""An op moves from `torch.library.custom_op` to `compilecheck.custom_op`."""

from collections.abc import Iterator, Sequence

import libcst as cst

from ...model.report import Finding
from ..draft import Draft
from ..scene import Scene
from ..syntax.patch import Patch
from ..syntax.source import Source, dotted, each_in, only_statement, walk
from .registrations import calls_naming

TORCHS = "torch.library.custom_op"


def registration_of(op: str, finding: Finding, scene: Scene) -> tuple[Source, cst.Call] | None:
    """The decorator on the op's function, or else a call that names the op."""
    candidates = list(calls_naming(op, scene))
    for place in scene.cause(finding).places[-1:]:
        decorators = place.statement.decorators if isinstance(place.statement, cst.FunctionDef) else ()
        candidates[:0] = ((place.source, one.decorator) for one in decorators if isinstance(one.decorator, cst.Call))
    return next(((source, call) for source, call in candidates if imported_as(call.func, source) == TORCHS), None)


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
    """Each with its statement, the name that it binds, and what that stands for."""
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
    mentions = (one for one in each_in(source.module, cst.Name) if one.value == unused and source.is_read(one))
    if len(imports) != 1 or not all(source.is_within(one, imports[0][1]) for one in mentions):
        return patch
    (alias, statement), line = imports[0], source.parent(imports[0][1])
    assert not isinstance(statement.names, cst.ImportStar)
    if others := [one for one in statement.names if one is not alias]:
        others[-1] = others[-1].with_changes(comma=statement.names[-1].comma)
        patch.replace(statement, statement.with_changes(names=others))
    elif line in source.module.body and only_statement(line) and "#" not in source.code(line):
        patch.replace(line, ())
    return patch
