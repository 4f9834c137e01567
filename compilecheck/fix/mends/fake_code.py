"""Writing a fake down."""

from collections.abc import Sequence

import libcst as cst

from ...model.studies import Returned
from ..inference.fakes import Fake
from ..syntax.patch import definition, statements
from ..syntax.source import Source
from ..syntax.spelling import bracketed, check

UNCONFIRMED = "confirmed only for "


def fake_function(source: Source, decorator: str, parameters: Sequence[str], fake: Fake) -> cst.FunctionDef:
    lines = [check(condition, UNCONFIRMED + condition, source) for condition in fake.assumptions]
    lines += (f"{name} = torch.library.get_ctx().new_dynamic_size()" for name in fake.unbacked)
    lines += [_return(source, fake)] if fake.result else []
    header = f"@{decorator}\n" + bracketed("def _", parameters, ":\n    pass", source)
    return definition(header).with_changes(body=cst.IndentedBlock(statements("\n".join(lines))))


def _return(source: Source, fake: Fake) -> str:
    if fake.returned is Returned.TENSOR:
        call = cst.ensure_type(cst.parse_expression(fake.result[0]), cst.Call)
        arguments = [source.code(one.with_changes(comma=cst.MaybeSentinel.DEFAULT)) for one in call.args]
        return bracketed(f"return {source.code(call.func)}", arguments, "", source, depth=1)
    opening, closing = "[]" if fake.returned is Returned.LIST else "()"
    line = f"return {', '.join(fake.result)}"
    if fake.returned is Returned.TUPLE and len(fake.result) > 1 and len(line) + 4 <= source.line_length:
        return line
    return "\n".join([f"return {opening}", *(f"    {one}," for one in fake.result), closing])
