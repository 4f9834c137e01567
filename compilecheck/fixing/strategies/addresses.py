"""Makes compiled code always copy where a branch on addresses only decides whether to copy."""

from collections.abc import Iterator, Sequence

import libcst as cst

from ...model.report import Edit, NotChecked
from ..codegen.patch import Patch
from ..codegen.source import Source, each_in, last_name, only_statement
from ..codegen.spelling import atom
from ..context import Cause, FixContext, Place, Step
from . import regions


def propose(cause: Cause, context: FixContext) -> Iterator[Step]:
    for place in reversed(cause.places):
        for condition, copies_if_true in _conditions(place, context):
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
            yield Step(context.draft.patched(patch), edit, not_proved=(gap,))


def _conditions(place: Place, context: FixContext) -> Iterator[tuple[cst.BaseExpression, bool]]:
    """Yield each expression on the line whose value only chooses a copy, with the truth value that does."""
    source, assignment = place.source, only_statement(place.statement)
    tests = (node.test for node in (place.statement, *place.expressions) if isinstance(node, cst.If | cst.IfExp))
    uses: dict[cst.BaseExpression, Sequence[cst.CSTNode]] = {test: [test] for test in tests}
    if isinstance(assignment, cst.Assign):
        uses[assignment.value] = regions.region_of(place, context, place.statement).reads_outside
    for expression, readers in uses.items():
        match list({_value_that_copies(reader, source) for reader in readers}):
            case [bool(value)]:
                yield expression, value


def _value_that_copies(node: cst.CSTNode, source: Source) -> bool | None:
    match parent := source.parent(node):
        case cst.UnaryOperation(operator=cst.Not()):
            return None if (value := _value_that_copies(parent, source)) is None else not value
        case cst.If() | cst.IfExp() if parent.test is node:
            return _copies_if_true(parent, source)
    return None


def _copies_if_true(branch: cst.If | cst.IfExp, source: Source) -> bool | None:
    """Return whether the true branch copies. Return `None` unless one branch copies tensors and the other does not."""
    if isinstance(branch, cst.IfExp):
        return _which_copies(branch.body, branch.orelse)
    if branch.orelse or not isinstance(source.parent(branch), cst.IndentedBlock):
        return None
    body = [only_statement(line) or line for line in branch.body.body]
    if all(isinstance(node, cst.Assign) and _is_copy(node.value, node.targets[0].target) for node in body):
        return True
    block = source.block_of(branch)
    following = [only_statement(line) for line in block[block.index(branch) + 1 :][:1]]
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
    is_plain = last_name(copy) in ("clone", "contiguous") and not any(each_in(arg, cst.Call) for arg in copy.args)
    return is_plain and (inner.deep_equals(original) or _is_copy(inner, original))
