"""Writing a contract down: the decorator, the layouts and checks in the body, and the fake."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence

import libcst as cst

from ...model.studies import Returned
from ..declined import Declined
from ..inference.contract import Contract
from ..inference.fakes import Fake
from ..syntax.patch import Patch, after_docstring, decorated, replaced, statements
from ..syntax.region import returns_in
from ..syntax.source import Source, each_in, only_statement, parameters_of
from ..syntax.spelling import bracketed, called, string, strings, unused_name

UNCONFIRMED = "the fake was confirmed only for "


def as_op(source: Source, function: cst.FunctionDef, op: str, contract: Contract, plain: bool) -> Patch:
    takes_constants = "Constant[" in source.code(function.params)
    writes_a_copy = bool(set(contract.contiguous) & set(contract.written))
    is_jit = not plain and (takes_constants or writes_a_copy or bool(contract.returned_input))
    written = [name for name in contract.written if name != contract.returned_input]
    options = [f"mutates_args={strings(written, source)}"] if written or not is_jit else []
    if contract.returned_input:
        options.append(f"returns={string(contract.returned_input, source)}")
    if is_jit and contract.contiguous:
        options.append(f"contiguous={strings(contract.contiguous, source)}")
    maker = "torch.library.custom_op" if plain else "compilecheck.jit_op" if is_jit else "compilecheck.custom_op"

    changed = _with_own_outputs(function, contract)
    changed = with_layouts(source, changed, () if is_jit else contract.contiguous, contract.written)
    checks = [check(source, guard, f"the kernel needs {guard}") for guard in contract.guards]
    changed = after_docstring(changed, [line for code in checks for line in statements(code)])
    changed = changed.with_changes(returns=cst.Annotation(cst.parse_expression(_result_type(contract.fake))))
    changed = decorated(_fitted(source, changed), bracketed(maker, [string(op, source), *options], "", source))
    if contract.saw_no_write:
        remark = cst.EmptyLine(comment=cst.Comment("# No write was seen, so every tensor is declared as written."))
        changed = changed.with_changes(leading_lines=[*changed.leading_lines, remark])

    patch = Patch(source)
    patch.need("torch", *([] if plain else ["compilecheck"]))
    patch.replace(function, changed)
    if contract.fake:
        registered = f"{function.name.value}.register_fake"
        patch.define_after(function, [fake_function(source, registered, _bare(source, function), contract.fake)])
    return patch


def check(source: Source, condition: str, message: str) -> str:
    return bracketed("torch._check", [condition, f"lambda: {string(message, source)}"], "", source, depth=1)


def fake_function(source: Source, decorator: str, parameters: Sequence[str], fake: Fake) -> cst.FunctionDef:
    header = f"@{decorator}\n" + bracketed("def _", parameters, ":\n    pass", source)
    return cst.ensure_type(statements(header)[0], cst.FunctionDef).with_changes(body=fake_body(source, fake))


def fake_body(source: Source, fake: Fake) -> cst.IndentedBlock:
    lines = [check(source, condition, UNCONFIRMED + condition) for condition in fake.assumptions]
    lines += (f"{name} = torch.library.get_ctx().new_dynamic_size()" for name in fake.unbacked)
    result = f"return {', '.join(fake.result)}"
    if fake.returned is Returned.TENSOR:
        call = cst.ensure_type(cst.parse_expression(fake.result[0]), cst.Call)
        arguments = [source.code(one.with_changes(comma=cst.MaybeSentinel.DEFAULT)) for one in call.args]
        result = bracketed(f"return {source.code(call.func)}", arguments, "", source, depth=1)
    elif fake.returned is Returned.LIST:
        result = f"return [{', '.join(fake.result)}]"
    elif fake.returned is Returned.TUPLE and (len(fake.result) == 1 or len(result) + 4 > source.line_length):
        result = "\n".join(["return (", *(f"    {one}," for one in fake.result), ")"])
    return cst.IndentedBlock([line for code in (*lines, result) for line in statements(code)])


def with_layouts(
    source: Source, function: cst.FunctionDef, names: Sequence[str], written: Collection[str]
) -> cst.FunctionDef:
    """A tensor that is written is copied back, which costs nothing when there was no copy."""
    types = {
        one.name.value: source.code(one.annotation.annotation) if one.annotation else ""
        for one in parameters_of(function)
    }
    has_one_exit = not any(returns_in(cst.IndentedBlock(list(function.body.body[:-1]))))  # type: ignore[arg-type]
    final = only_statement(function.body.body[-1])
    returns_variables = isinstance(final, cst.Return) and not each_in(final, cst.Call)
    can_copy_back = has_one_exit and (returns_variables or not any(returns_in(function.body)))
    before, after = [], []
    for name in names:
        is_list, is_optional = (
            "[" in types.get(name, "").replace("Optional[", ""),
            "None" in types.get(name, "") or "Optional" in types.get(name, ""),
        )
        if name not in written:
            dense = f"[part.contiguous() for part in {name}]" if is_list else f"{name}.contiguous()"
            before.append(f"{name} = None if {name} is None else {dense}" if is_optional else f"{name} = {dense}")
        elif can_copy_back and not (is_list or is_optional):
            given = unused_name(f"given_{name}", source.names)
            before.append(f"{given}, {name} = {name}, {name}.contiguous()")
            after.append(f"{given}.copy_({name})")
        else:
            condition = f"all(part.is_contiguous() for part in {name})" if is_list else f"{name}.is_contiguous()"
            before.append(
                check(
                    source,
                    f"{name} is None or {condition}" if is_optional else condition,
                    f"`{name}` must be contiguous",
                )
            )
    function = after_docstring(function, [line for code in before for line in statements(code)])
    body = list(function.body.body)
    end = len(body) - returns_variables
    body[end:end] = [line for code in after for line in statements(code)]
    return function.with_changes(body=function.body.with_changes(body=body))


def _with_own_outputs(function: cst.FunctionDef, contract: Contract) -> cst.FunctionDef:
    """An op may return only memory that nothing else has."""
    if contract.returned_input:
        *_, last = returns = list(returns_in(function.body))
        if len(returns) > 1 or only_statement(function.body.body[-1]) is not last or last.value is None:
            raise Declined("it returns the tensor that it writes from more than one place")
        line = function.body.body[-1]
        return replaced(function, {line: []} if isinstance(last.value, cst.Name) else {last: cst.Expr(last.value)})
    if not contract.shared or not contract.fake:
        return function
    cloned = functools.partial(_cloned, contract.shared, contract.fake.returned)
    return replaced(function, dict.fromkeys(returns_in(function.body), cloned))


def _cloned(places: Collection[int], returned: Returned, statement: cst.Return) -> cst.Return:
    value = statement.value
    assert value
    if returned is Returned.TENSOR:
        return statement.with_changes(value=called(value, "clone"))
    if isinstance(value, cst.Tuple | cst.List) and all(isinstance(one, cst.Element) for one in value.elements):
        elements = (
            one.with_changes(value=called(one.value, "clone")) if at in places else one
            for at, one in enumerate(value.elements)
        )
        return statement.with_changes(value=value.with_changes(elements=list(elements)))
    template = cst.parse_expression(f"{returned.value}(part.clone() for part in _)")
    return statement.with_changes(value=replaced(template, {each_in(template, cst.Name)[-1]: value}))


def _result_type(fake: Fake | None) -> str:
    types: Mapping[Returned, str] = {
        Returned.TUPLE: f"tuple[{', '.join(['torch.Tensor'] * len(fake.result if fake else ()))}]",
        Returned.LIST: "list[torch.Tensor]",
    }
    return types.get(fake.returned, "torch.Tensor") if fake else "None"


def _spelled(source: Source, parameters: cst.Parameters) -> Iterator[str]:
    for one in parameters.children:
        plain = {"comma": cst.MaybeSentinel.DEFAULT}
        if isinstance(one, cst.Param):
            yield source.code(one.with_changes(**plain, whitespace_after_param=cst.SimpleWhitespace("")))
        else:
            yield "*" if isinstance(one, cst.ParamStar) else "/"


def _bare(source: Source, function: cst.FunctionDef) -> list[str]:
    tight = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
    changes = {
        one: one.with_changes(annotation=None, equal=tight if one.default else one.equal)
        for one in parameters_of(function)
    }
    return list(_spelled(source, replaced(function.params, changes)))


def _fitted(source: Source, function: cst.FunctionDef) -> cst.FunctionDef:
    """With its signature wrapped anew, unless that holds comments."""
    assert function.returns
    if each_in(function.params, cst.Comment) or each_in(function.whitespace_before_params, cst.Comment):
        return function
    tail = f" -> {source.code(function.returns.annotation)}:"
    header = bracketed(f"def {function.name.value}", list(_spelled(source, function.params)), tail, source)
    model = cst.ensure_type(statements(f"{header}\n    pass")[0], cst.FunctionDef)
    return function.with_changes(params=model.params, whitespace_before_params=model.whitespace_before_params)
