"""Adds a missing fake to an op, or corrects a wrong one."""

from collections.abc import Iterator, Sequence

import libcst as cst

from ...model.fixing import Declared
from ...model.report import Edit
from ..codegen.fakes import fake_function
from ..codegen.patch import Patch
from ..codegen.source import Source, dotted, each_in, is_docstring, parameters_of
from ..codegen.spelling import string
from ..context import Cause, FixContext, Step
from ..infer.fakes import infer_fake
from ..infer.op_spec import without_faults
from ..reasons import Declined, Reason
from .registrations import calls_naming, op_of, with_new_cache_key

Statement = tuple[Source, cst.BaseStatement]


def propose(cause: Cause, context: FixContext) -> Iterator[Step]:
    if cause.finding.rule == "data-dependent" and cause.finding.library:
        raise Declined(Reason.INSTALLED)
    name = op_of(cause, context)
    sampled = context.runner.sample(context.draft, name)
    declared = sampled.declared
    assert declared
    fake = infer_fake(without_faults(sampled.samples))
    verb = "Corrected the fake of" if declared.op.fake else "Added a fake to"
    edit = Edit(f"{verb} `{name}`.", (cause.finding.rule,), (fake.evidence,), fake.limit)

    definition = context.definition(declared.op.definition)
    variable = _variable(definition)
    existing = context.definition(declared.op.fake) or (_one_liner(definition[0], variable) if definition else None)
    if declared.op.fake and not existing:
        raise Declined(Reason.FAKE_NOT_EDITABLE, op=name)
    known = existing or (definition if variable else None)
    for source, anchor in [known] if known else _after_registration(name, cause, context):
        is_at_hand = variable and definition and definition[0] is source
        decorator = (
            f"{variable}.register_fake" if is_at_hand else f"torch.library.register_fake({string(name, source)})"
        )
        new = fake_function(source, decorator, _parameters(declared), fake)
        step = Step(context.draft.patched(_placed(source, new, anchor, replaces=bool(existing))), edit)
        yield with_new_cache_key(step, name, context) if declared.op.fake else step


def _placed(source: Source, new: cst.FunctionDef, anchor: cst.BaseStatement, *, replaces: bool) -> Patch:
    patch = Patch(source)
    patch.need("torch")
    if replaces and isinstance(anchor, cst.FunctionDef):
        is_alike = _names(anchor) == _names(new)
        body = new.body.with_changes(body=[*filter(is_docstring, anchor.body.body[:1]), *new.body.body])
        patch.replace(anchor, anchor.with_changes(params=(anchor if is_alike else new).params, body=body))
    elif source.parent(anchor) is not source.module:
        patch.replace(
            anchor, [*([] if replaces else [anchor]), new.with_changes(leading_lines=[cst.EmptyLine(indent=False)])]
        )
    else:
        patch.define_after(anchor, [new])
        if replaces:
            patch.replace(anchor, [])
    return patch


def _names(function: cst.FunctionDef) -> list[str]:
    return [parameter.name.value for parameter in parameters_of(function)]


def _parameters(declared: Declared) -> Sequence[str]:
    spelled = [f"{arg}={declared.defaults[arg]}" if arg in declared.defaults else arg for arg in declared.parameters]
    if declared.keyword_only:
        spelled.insert(len(spelled) - len(declared.keyword_only), "*")
    return spelled


def _variable(definition: Statement | None) -> str | None:
    """Return the name that a decorator has bound the op to."""
    function = definition[1] if definition else None
    return function.name.value if isinstance(function, cst.FunctionDef) and function.decorators else None


def _one_liner(source: Source, variable: str | None) -> Statement | None:
    calls = (call for call in each_in(source.module, cst.Call) if dotted(call.func) == f"{variable}.register_fake")
    statement = next((source.statement_at(source.span(call).start.line) for call in calls), None)
    return (source, statement) if statement else None


def _after_registration(name: str, cause: Cause, context: FixContext) -> Iterator[Statement]:
    """Yield places for the fake: after the last statement that names the op, then before and after its caller."""
    for source, call in list(calls_naming(name, context))[-1:]:
        yield source, source.top_statement(call)
    source, body = cause.places[-1].source, cause.places[-1].source.module.body
    yield source, body[max(body.index(source.top_statement(cause.places[-1].statement)) - 1, 0)]
    yield source, body[-1]
