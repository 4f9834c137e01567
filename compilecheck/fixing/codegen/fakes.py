"""Writes the source code of an inferred fake."""

from collections.abc import Sequence

import libcst as cst

from ...model.kernels import Returned
from ..infer.fakes import Fake
from .patch import definition, statements
from .source import Source
from .spelling import bracketed, check

_NEW_SIZE = "torch.library.get_ctx().new_dynamic_size()"


def fake_function(source: Source, decorator: str, parameters: Sequence[str], fake: Fake) -> cst.FunctionDef:
    """Return a fake that its decorator registers."""
    sizes = [f"{size.name} = {_NEW_SIZE}" for size in fake.unbacked]
    return _function(source, f"@{decorator}\n" + bracketed("def _", parameters, ":", source), sizes, fake)


def callable_fake(source: Source, name: str, parameters: Sequence[str], fake: Fake) -> cst.FunctionDef:
    """Return a fake that the op can call too, with the real value of each size that depends on the data."""
    names = [size.name for size in fake.unbacked]
    sizes = [f"{size} = {_NEW_SIZE} if {size} is None else {size}" for size in names]
    header = bracketed(f"def {name}", [*parameters, *(f"{size}=None" for size in names)], ":", source)
    return _function(source, header, sizes, fake)


def _function(source: Source, header: str, sizes: Sequence[str], fake: Fake) -> cst.FunctionDef:
    checks = [check(condition, f"confirmed only for {condition}", source) for condition in fake.assumptions]
    body = statements("\n".join([*checks, *sizes, _return(source, fake) if fake.result else "pass"]))
    return definition(f"{header}\n    pass").with_changes(body=cst.IndentedBlock(body))


def _return(source: Source, fake: Fake) -> str:
    if fake.returned is Returned.TENSOR:
        call = cst.ensure_type(cst.parse_expression(fake.result[0]), cst.Call)
        arguments = [source.code(argument.with_changes(comma=cst.MaybeSentinel.DEFAULT)) for argument in call.args]
        return bracketed(f"return {source.code(call.func)}", arguments, "", source, depth=1)
    opening, closing = "[]" if fake.returned is Returned.LIST else "()"
    line = f"return {', '.join(fake.result)}"
    if fake.returned is Returned.TUPLE and len(fake.result) > 1 and len(line) + 4 <= source.line_length:
        return line
    return "\n".join([f"return {opening}", *(f"    {output}," for output in fake.result), closing])
