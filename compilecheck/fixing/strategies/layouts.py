"""Gives a kernel the contiguous tensors that it assumes."""

from collections.abc import Collection, Iterator, Sequence

import libcst as cst

from ...model.audit import LayoutMattered, Op
from ...model.events import each
from ...model.kernels import Varied
from ...model.report import Edit
from ..codegen import spelling
from ..codegen.patch import Patch, after_docstring, statements
from ..codegen.region import returns_in
from ..codegen.source import Source, dotted, each_in, last_name, only_statement, parameters_of
from ..codegen.spelling import check, listed, unused_name
from ..context import Cause, FixContext, Step
from ..infer.sizes import parameter_of
from ..reasons import Declined, Reason
from .registrations import calls_naming, op_of


def propose(cause: Cause, context: FixContext) -> Iterator[Step]:
    """Yield steps that make the arguments of an existing op contiguous."""
    name = op_of(cause, context)
    seen = [event for event in each(context.events, LayoutMattered) if event.call.op.name == name]
    if any(event.may_be_required for event in seen):
        raise Declined(Reason.LAYOUT_MAY_BE_REQUIRED)
    op, schema = seen[0].call.op, [argument.name for argument in seen[0].call.arguments]
    # The audit stops at one argument, and the target may never pass the others in another layout.
    example, *others = context.runner.sample(context.draft, name).samples
    labels = [
        sample.variation.argument
        for sample in others
        if sample.kind is Varied.LAYOUT and sample.differs and example.tensors[sample.variation.argument].is_contiguous
    ]
    wanted = {*map(parameter_of, labels), *(event.argument.parameter for event in seen)}
    for source, function in _kernels(op, context):
        own = [parameter.name.value for parameter in parameters_of(function)]
        renamed = dict(zip(schema, schema if set(schema) <= set(own) else own, strict=False))
        names = [renamed[parameter] for parameter in renamed if parameter in wanted]
        patch = Patch(source)
        patch.need("torch")
        patch.replace(function, with_layouts(source, function, names, list(map(renamed.get, op.mutates))))
        description = f"`{name}` now makes {listed(names)} contiguous, since its kernel ignores strides."
        yield Step(context.draft.patched(patch), Edit(description, (cause.finding.rule,)))


def _kernels(op: Op, context: FixContext) -> Iterator[tuple[Source, cst.FunctionDef]]:
    """Yield the function under `custom_op`, and those that `impl` registers."""
    if (found := context.definition(op.definition)) and isinstance(found[1], cst.FunctionDef):
        yield found[0], found[1]
    for source, call in calls_naming(op.name, context):
        if last_name(call) in ("impl", "register_kernel", "jit_op"):
            given = [dotted(argument.value) for argument in call.args]
            for function in each_in(source.module, cst.FunctionDef):
                if function.name.value in given or source.parent(call) in function.decorators:
                    yield source, function


def with_layouts(
    source: Source, function: cst.FunctionDef, names: Sequence[str], written: Collection[object]
) -> cst.FunctionDef:
    """Return the function with these arguments made contiguous. The copy of a written tensor is copied back."""
    kinds = {parameter.name.value: spelling.kind_of(source, parameter) for parameter in parameters_of(function)}
    final = only_statement(function.body.body[-1])
    has_one_exit = all(node is final for node in returns_in(function.body))
    opening, closing = [], []
    for name in names:
        kind = kinds[name]
        if name not in written:
            dense = f"[part.contiguous() for part in {name}]" if kind.is_list else f"{name}.contiguous()"
            opening.append(f"{name} = None if {name} is None else {dense}" if kind.is_optional else f"{name} = {dense}")
        elif has_one_exit and not kind.is_list:
            given = unused_name(f"given_{name}", source.names)
            opening.append(
                f"{given}, {name} = {name}, {f'None if {name} is None else ' * kind.is_optional}{name}.contiguous()"
            )
            closing.append(f"if {name} is not {given}:\n    {given}.copy_({name})")
        else:
            holds = f"all(part.is_contiguous() for part in {name})" if kind.is_list else f"{name}.is_contiguous()"
            opening.append(
                check(f"{name} is None or " * kind.is_optional + holds, f"{name} must be contiguous", source)
            )
    function = after_docstring(function, statements("\n".join(opening)))
    return _before_return(function, statements("\n".join(closing))) if closing else function


def _before_return(function: cst.FunctionDef, added: list[cst.BaseStatement]) -> cst.FunctionDef:
    *body, line = function.body.body
    final = only_statement(line)
    if not isinstance(final, cst.Return):
        ending = [line, *added]
    elif final.value and each_in(final, cst.Call):  # which may be the launch
        result = cst.Name(unused_name("result", {name.value for name in each_in(function, cst.Name)}))
        keeping = line.with_changes(body=[cst.Assign([cst.AssignTarget(result)], final.value)])
        ending = [keeping, *added, *statements(f"return {result.value}")]
    else:
        ending = [*added, line]
    return function.with_changes(body=function.body.with_changes(body=[*body, *ending]))
