"""An op that exists already gets the fake, the `mutates_args` or the layout that its kernel calls for."""

import re
from collections.abc import Iterator
from string import ascii_lowercase
from typing import Any

import libcst as cst

from ...model.audit import LayoutMattered, Mutated
from ...model.events import Unchecked, each, last
from ...model.report import Edit
from ...model.studies import Declared, Sample, Study, Topic
from ..declined import Declined
from ..inference.contract import parameter_of, without_faults
from ..inference.fakes import infer_fake
from ..scene import Cause, Scene, Step
from ..syntax.patch import Patch
from ..syntax.source import Source, dotted, each_in, is_docstring, last_name, parameters_of
from ..syntax.spelling import listed, string, strings
from . import op_code


def propose_fake(cause: Cause, scene: Scene) -> Iterator[Step]:
    name = _op_of(cause)
    declared, samples = _studied(name, scene)
    fake = infer_fake(without_faults(samples))
    verb = "Corrected the fake of" if declared.op.fake else "Added a fake to"
    edit = Edit(f"{verb} `{name}`.", (cause.finding.rule,), (fake.evidence,), fake.limit)
    spelled = [f"{one}={declared.defaults[one]}" if one in declared.defaults else one for one in declared.parameters]
    if declared.keyword_only:
        spelled.insert(len(spelled) - len(declared.keyword_only), "*")

    definition, existing = scene.definition(declared.op.definition), scene.definition(declared.op.fake)
    variable = (
        definition[1].name.value
        if definition and isinstance(definition[1], cst.FunctionDef) and definition[1].decorators
        else None
    )
    existing = existing or (_shorthand(definition[0], variable) if definition and variable else None)
    if declared.op.fake and not existing:
        raise Declined("its fake is not in a file that may be edited")
    for source, anchor in (
        [existing] if existing else [definition] if definition and variable else _after_definition(name, cause, scene)
    ):
        patch = Patch(source)
        patch.need("torch")
        is_at_hand = variable and definition and definition[0] is source
        decorator = (
            f"{variable}.register_fake" if is_at_hand else f"torch.library.register_fake({string(name, source)})"
        )
        new = op_code.fake_function(source, decorator, spelled, fake)
        if existing and isinstance(anchor, cst.FunctionDef):
            is_alike = [one.name.value for one in parameters_of(anchor)] == list(declared.parameters)
            lines: list[Any] = [*filter(is_docstring, anchor.body.body[:1]), *new.body.body]
            patch.replace(
                anchor, anchor.with_changes(params=(anchor if is_alike else new).params, body=cst.IndentedBlock(lines))
            )
        elif source.parent(anchor) is not source.module:
            patch.replace(
                anchor, [*([] if existing else [anchor]), new.with_changes(leading_lines=[cst.EmptyLine(indent=False)])]
            )
        else:
            patch.define_after(anchor, [new])
            if existing:
                patch.replace(anchor, [])
        yield Step(scene.draft.patched(patch), edit)


def propose_mutation(cause: Cause, scene: Scene) -> Iterator[Step]:
    name = _op_of(cause)
    seen = [one for one in each(scene.events, Mutated) if one.call.op.name == name]
    undeclared = {parameter_of(one.argument.strip("`")) for one in seen}
    written = [one.name for one in seen[0].call.arguments if one.name in {*undeclared, *seen[0].call.op.mutates}]
    edit = Edit(f"Declared that `{name}` writes {listed(written)}.", (cause.finding.rule,))
    short = name.partition("::")[2]
    for source in scene.sources_mentioning(short):
        patch = Patch(source)
        for call in each_in(source.module, cst.Call):
            is_definition = _names_op(call, name) and last_name(call) in ("custom_op", "jit_op", "triton_op", "define")
            for one in call.args:
                text = getattr(one.value, "evaluated_value", None)
                is_schema = isinstance(text, str) and re.match(
                    rf"(\w+::)?{re.escape(short)}\(" if not is_definition else r"\(", text
                )
                if is_definition and one.keyword and one.keyword.value == "mutates_args":
                    patch.replace(one.value, cst.parse_expression(strings(written, source)))
                elif is_schema:
                    for part in each_in(one.value, cst.SimpleString):
                        patch.replace(part, part.with_changes(value=_marked(part.value, str(text), sorted(undeclared))))
            if is_definition and last_name(call) == "jit_op" and "mutates_args" not in source.code(call):
                added = cst.ensure_type(cst.parse_expression(f"_(mutates_args={strings(written, source)})"), cst.Call)
                patch.replace(call, call.with_changes(args=[*call.args, *added.args]))
        if patch.has_changes:
            yield Step(scene.draft.patched(patch), edit)


def propose_layout(cause: Cause, scene: Scene) -> Iterator[Step]:
    name = _op_of(cause)
    seen = [one for one in each(scene.events, LayoutMattered) if one.call.op.name == name]
    if any(one.may_be_required for one in seen):
        raise Declined("the example passes this layout too, so it may be the one that the kernel is written for")
    op, schema = seen[0].call.op, [one.name for one in seen[0].call.arguments]
    labels = [one.argument.strip("`") for one in seen]
    labels += (one.altered for one in _studied(name, scene)[1] if one.differs and one.tensors[one.altered].shape)
    example = _studied(name, scene)[1][0]
    wanted = {
        parameter_of(label)
        for label in labels
        if label in [one.argument.strip("`") for one in seen] or example.tensors[label].is_contiguous
    }
    for source, function in [found] if (found := scene.definition(op.definition)) else _kernels(name, scene):
        if isinstance(function, cst.FunctionDef) and function.body:
            own = [one.name.value for one in parameters_of(function)]
            renamed = {one: one for one in schema} if set(schema) <= set(own) else dict(zip(schema, own, strict=False))
            names = [renamed[one] for one in schema if one in wanted and one in renamed]
            patch = Patch(source)
            patch.replace(
                function, op_code.with_layouts(source, function, names, [renamed.get(one, one) for one in op.mutates])
            )
            description = f"`{name}` now makes {listed(names)} contiguous, since its kernel ignores strides."
            yield Step(scene.draft.patched(patch), Edit(description, (cause.finding.rule,)))


def _op_of(cause: Cause) -> str:
    if not (match := re.search(r"`(\w+::[\w.]+)`", cause.finding.message)):
        raise Declined("it is not about a custom op")
    return match[1]


def _studied(name: str, scene: Scene) -> tuple[Declared, list[Sample]]:
    scene.lab.announce(f"learning the contract of `{name}`")
    events = scene.lab.study(scene.draft, Study(Topic.CONTRACT, op=name))
    declared, samples, gap = last(events, Declared), each(events, Sample), last(events, Unchecked)
    if not declared or not samples:
        raise Declined(gap.reason if gap else "it could not be run on copies of its arguments")
    return declared, samples


def _names_op(call: cst.Call, name: str) -> bool:
    short = name.partition("::")[2]
    texts = (one.value for one in call.args if isinstance(one.value, cst.BaseString))
    spelled = (cst.Module([]).code_for_node(text).rstrip("\"'") for text in texts)
    return any(re.search(rf"(::|[\"']){re.escape(short)}$", text) for text in spelled)


def _marked(part: str, schema: str, names: list[str]) -> str:
    free = (letter for letter in ascii_lowercase if f"({letter}" not in schema.partition("(")[2])
    for name, letter in zip(names, free, strict=False):
        part = re.sub(rf"\bTensor(?=[\[\]?]*\s+{re.escape(name)}\b)", f"Tensor({letter}!)", part, count=1)
    return part


def _shorthand(source: Source, variable: str) -> tuple[Source, cst.BaseStatement] | None:
    calls = (one for one in each_in(source.module, cst.Call) if dotted(one.func) == f"{variable}.register_fake")
    statement = next((source.statement_at(source.span(call).start.line) for call in calls), None)
    return (source, statement) if statement else None


def _after_definition(name: str, cause: Cause, scene: Scene) -> Iterator[tuple[Source, cst.BaseStatement]]:
    """After the last statement that registers the op or, for one from elsewhere, before its first caller."""
    short = name.partition("::")[2]
    for source in scene.sources_mentioning(short):
        calls = [
            one
            for one in each_in(source.module, cst.Call)
            if _names_op(one, name) or f'"{short}(' in source.code(one).replace("'", '"')
        ]
        for call in calls[-1:]:
            yield source, source.top_statement(call)
    for place in cause.places[-1:]:
        body = place.source.module.body
        yield place.source, body[max(body.index(place.source.top_statement(place.statement)) - 1, 0)]
        yield place.source, body[-1]


def _kernels(name: str, scene: Scene) -> Iterator[tuple[Source, cst.BaseStatement]]:
    """The functions that `impl` registers for it."""
    for source in scene.sources_mentioning(name.partition("::")[2]):
        functions = {one.name.value: one for one in source.module.body if isinstance(one, cst.FunctionDef)}
        for call in each_in(source.module, cst.Call):
            if last_name(call) in ("impl", "register_kernel") and _names_op(call, name):
                owner = source.function_of(call) if isinstance(source.parent(call), cst.Decorator) else None
                given = (functions.get(dotted(one.value)) for one in call.args)
                if function := owner or next(filter(None, given), None):
                    yield source, function
