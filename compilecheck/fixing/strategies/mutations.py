"""Makes an op declare the arguments that it was seen to mutate."""

import functools
import re
from collections.abc import Iterator, Sequence
from string import ascii_lowercase

import libcst as cst

from ...model.audit import Mutated
from ...model.events import each
from ...model.report import Edit
from ..codegen.patch import Patch
from ..codegen.source import Source, each_in, last_name
from ..codegen.spelling import listed, strings
from ..context import Cause, FixContext, Step
from .registrations import calls_naming, op_of, with_new_cache_key


def propose(cause: Cause, context: FixContext) -> Iterator[Step]:
    name = op_of(cause, context)
    seen = [event for event in each(context.events, Mutated) if event.call.op.name == name]
    undeclared, call = {event.argument.parameter for event in seen}, seen[0].call
    written = [argument.name for argument in call.arguments if argument.name in {*undeclared, *call.op.mutates}]
    edit = Edit(f"Declared that `{name}` writes {listed(written)}.", (cause.finding.rule,))
    for source, registration in calls_naming(name, context):
        if (patch := _declaring(source, registration, written)).has_changes:
            yield with_new_cache_key(Step(context.draft.patched(patch), edit), name, context)


def _declaring(source: Source, registration: cst.Call, written: Sequence[str]) -> Patch:
    patch, names = Patch(source), strings(written, source)
    code = source.code(registration)
    free = (letter for letter in ascii_lowercase if f"Tensor({letter}" not in code)
    letters = list(zip(written, free, strict=False))
    for text in each_in(registration, cst.SimpleString):
        if (marked := functools.reduce(_marked, letters, text.value)) != text.value:
            patch.replace(text, text.with_changes(value=marked))
    given = [arg.value for arg in registration.args if arg.keyword and arg.keyword.value == "mutates_args"]
    if given:
        patch.replace(given[0], cst.parse_expression(names))
    elif last_name(registration) == "jit_op":
        added = cst.ensure_type(cst.parse_expression(f"_(mutates_args={names})"), cst.Call).args
        patch.replace(registration, registration.with_changes(args=[*registration.args, *added]))
    return patch


def _marked(schema: str, argument: tuple[str, str]) -> str:
    name, letter = argument
    return re.sub(rf"\bTensor(?=[\[\]?]*\s+{re.escape(name)}\b)", f"Tensor({letter}!)", schema, count=1)
