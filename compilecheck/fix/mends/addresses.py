"""A branch on addresses that only decides whether to copy: compiled code always copies."""

from collections.abc import Iterator

import libcst as cst

from ...model.report import Edit, NotChecked
from ..scene import Cause, Place, Scene, Step
from ..syntax.patch import Patch
from ..syntax.source import Source, each_in, last_name, only_statement
from ..syntax.spelling import atom
from . import regions


def propose(cause: Cause, scene: Scene) -> Iterator[Step]:
    for place in reversed(cause.places):
        for condition, copies_if_true in _conditions(place, scene):
            compiling = cst.parse_expression(f"{'' if copies_if_true else 'not '}torch.compiler.is_compiling()")
            operand = atom(condition) if isinstance(condition, cst.BooleanOperation | cst.IfExp) else condition
            patch = Patch(place.source)
            patch.need("torch")
            patch.replace(
                condition, cst.BooleanOperation(compiling, cst.Or() if copies_if_true else cst.And(), operand)
            )
            edit = Edit(
                f"`{place.location.function}` reads addresses only to decide on a copy. Compiled, it always copies.",
                (cause.finding.rule,),
            )
            gap = NotChecked("alignment", "inductor may leave out a copy that changes no value")
            yield Step(scene.draft.patched(patch), edit, not_proved=(gap,))


def _conditions(place: Place, scene: Scene) -> Iterator[tuple[cst.BaseExpression, bool]]:
    source, statement = place.source, place.statement
    for branch in (one for one in (statement, *place.expressions) if isinstance(one, cst.If | cst.IfExp)):
        if (copies := _copies_if_true(branch, source)) is not None:
            yield branch.test, copies
    readers = regions.region_of(place, scene, statement).reads_outside
    if isinstance(assignment := only_statement(statement), cst.Assign) and len(readers) == 1:
        test: cst.CSTNode = readers[0]
        is_negated = isinstance(parent := source.parent(test), cst.UnaryOperation) and isinstance(
            parent.operator, cst.Not
        )
        user = source.parent(test := parent if is_negated else test)
        if (
            isinstance(user, cst.If | cst.IfExp)
            and user.test is test
            and (copies := _copies_if_true(user, source)) is not None
        ):
            yield assignment.value, copies != is_negated


def _copies_if_true(branch: cst.If | cst.IfExp, source: Source) -> bool | None:
    """`None` unless one way copies tensors and the other leaves them."""
    if isinstance(branch, cst.IfExp):
        return _which_copies(branch.body, branch.orelse)
    if branch.orelse or not isinstance(source.parent(branch), cst.IndentedBlock):
        return None
    body = [only_statement(one) or one for one in branch.body.body]
    if all(isinstance(one, cst.Assign) and _is_copy(one.value, one.targets[0].target) for one in body):
        return True
    block = source.block_of(branch)
    following = [only_statement(one) for one in block[block.index(branch) + 1 :][:1]]
    match (*body, *following):
        case cst.Return(value=cst.BaseExpression() as first), cst.Return(value=cst.BaseExpression() as second):
            return _which_copies(first, second)
    return None


def _which_copies(first: cst.BaseExpression, second: cst.BaseExpression) -> bool | None:
    return True if _is_copy(first, second) else False if _is_copy(second, first) else None


def _is_copy(copy: cst.BaseExpression, original: cst.BaseExpression) -> bool:
    if isinstance(copy, cst.Tuple) and isinstance(original, cst.Tuple) and len(copy.elements) == len(original.elements):
        return all(_is_copy(a.value, b.value) for a, b in zip(copy.elements, original.elements, strict=True))
    if not (isinstance(copy, cst.Call) and isinstance(copy.func, cst.Attribute)):
        return False
    inner = copy.func.value
    is_plain = last_name(copy) in ("clone", "contiguous") and not any(each_in(one, cst.Call) for one in copy.args)
    return is_plain and (inner.deep_equals(original) or _is_copy(inner, original))
