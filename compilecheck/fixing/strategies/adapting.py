"""Adapts a library, or an `autograd.Function` of the user's, whose gradient an op around its forward would lose."""

from collections.abc import Iterator

import libcst as cst

from ...model.report import Edit
from ..codegen.patch import Patch, statements
from ..codegen.source import dotted, only_statement
from ..codegen.spelling import string
from ..context import Cause, FixContext, Place, Step
from ..reasons import Declined, Reason

_ADAPT = "compilecheck.adapt"
_HOW = "Each call that Dynamo cannot trace becomes one op, with its own backward."


def propose(cause: Cause, context: FixContext) -> Iterator[Step]:
    finding = cause.finding
    if context.plain and finding.adapt:
        raise Declined(Reason.NEEDS_ADAPT, library=finding.adapt)
    if context.plain:
        return
    if not finding.adapt and (found := next(filter(None, map(_function_around, cause.places)), None)):
        place, function = found
        patch = Patch(place.source)
        decorator = cst.Decorator(cst.parse_expression(_ADAPT))
        patch.replace(function, function.with_changes(decorators=[decorator, *function.decorators]))
        yield _step(patch, function.name.value, cause, context)
    elif finding.library and finding.rule != "needs-gpu":
        yield _step(_with_call(cause.places[0], finding.library), finding.library, cause, context)


def _step(patch: Patch, name: str, cause: Cause, context: FixContext) -> Step:
    patch.need("compilecheck")
    edit = Edit(f"Adapted `{name}`. {_HOW}", (cause.finding.rule,))
    return Step(context.draft.patched(patch), edit, is_last_resort=not cause.finding.adapt)


def _function_around(place: Place) -> tuple[Place, cst.ClassDef] | None:
    """Return the `autograd.Function` that the place is in, unless it is adapted already."""
    for node in place.source.ancestors(place.statement):
        if isinstance(node, cst.ClassDef) and all(dotted(line.decorator) != _ADAPT for line in node.decorators):
            methods = {method.name.value for method in node.body.body if isinstance(method, cst.FunctionDef)}
            if {"forward", "backward"} <= methods:
                return place, node
    return None


def _with_call(place: Place, package: str) -> Patch:
    """Return a patch that adapts the package after the imports above the place, which may set up the path to it."""
    source, patch = place.source, Patch(place.source)
    body, call = source.module.body, f"{_ADAPT}({string(package, source)})"
    above = body[: body.index(source.top_statement(place.statement)) + 1]
    imports = [at for at, line in enumerate(above) if isinstance(only_statement(line), cst.Import | cst.ImportFrom)]
    earlier = [line for line in body if source.code(line).strip().startswith(f"{_ADAPT}(")]
    if earlier:
        patch.replace(earlier[-1], [earlier[-1], *statements(call)])
    elif imports and imports[-1] + 1 < len(body):
        patch.define_before(body[imports[-1] + 1], statements(call))
    elif imports:
        patch.define_after(body[imports[-1]], statements(call))
    else:
        patch.define_before(above[-1], statements(call))
    return patch
