"""Writing a contract down around a function."""

import functools
from collections.abc import Collection, Iterator

import libcst as cst

from ...model.studies import Returned
from ..declined import Declined
from ..inference.contract import Contract
from ..syntax import signatures
from ..syntax.patch import Patch, after_docstring, decorated, filled, replaced, statements
from ..syntax.region import returns_in
from ..syntax.source import each_in, only_statement, parameters_of
from ..syntax.spelling import bracketed, called, check, string, strings, unused_name
from .fake_code import fake_function
from .launches import Launch
from .layouts import with_layouts

_NO_WRITE = "# No write was seen, so every tensor is declared as written."
_AROUND_THE_OP = """
{header}
    # The op has no backward, and autograd can follow the function itself.
    if torch.is_grad_enabled() and {needs_gradients}:
        return {body}({arguments})
    return {op}({arguments})
"""


class OpWriter:
    def __init__(self, launch: Launch, op: str, contract: Contract, *, plain: bool) -> None:
        self._source, self._function, self._name = launch.source, launch.function, launch.name
        self._op, self._contract, self._plain = op, contract, plain
        writes_a_copy = set(contract.contiguous) & set(contract.written)
        self._is_jit = not plain and bool(launch.objects or writes_a_copy or contract.returned_input)

    def patch(self) -> Patch:
        source, function, patch = self._source, self._function, Patch(self._source)
        patch.need("torch", *([] if self._plain else ["compilecheck"]))
        if not self._contract.is_differentiable:
            patch.replace(function, self._remarked(decorated(self._body(), self._maker())))
            patch.define_after(function, self._fake(self._name))
            return patch
        body, op = (unused_name(f"_{self._name.lstrip('_')}_{end}", source.names) for end in ("body", "op"))
        patch.replace(function, self._body().with_changes(name=cst.Name(body)))
        definition = statements(self._maker(body, head=f"{op} = "))
        patch.define_after(function, [*definition, *self._fake(op), *statements(self._around(body, op))])
        return patch

    def _maker(self, *function: str, head: str = "") -> str:
        source, contract = self._source, self._contract
        written = [name for name in contract.written if name != contract.returned_input]
        options = [f"mutates_args={strings(written, source)}"] if written or not self._is_jit else []
        if contract.returned_input:
            options.append(f"returns={string(contract.returned_input, source)}")
        if self._is_jit and contract.contiguous:
            options.append(f"contiguous={strings(contract.contiguous, source)}")
        home, maker = "torch.library" if self._plain else "compilecheck", "jit_op" if self._is_jit else "custom_op"
        return bracketed(f"{head}{home}.{maker}", [string(self._op, source), *function, *options], "", source)

    def _body(self) -> cst.FunctionDef:
        source, contract = self._source, self._contract
        integers = (one for one in parameters_of(self._function) if one.name.value in contract.fractional)
        names = (
            name for one in integers for name in each_in(one.annotation or one.name, cst.Name) if name.value == "int"
        )
        function = _with_own_outputs(replaced(self._function, dict.fromkeys(names, cst.Name("float"))), contract)
        function = with_layouts(source, function, () if self._is_jit else contract.contiguous, contract.written)
        checks = (check(guard, f"the kernel needs {guard}", source) for guard in contract.guards)
        function = after_docstring(function, statements("\n".join(checks)))
        return signatures.returning(source, function, self._result_type())

    def _result_type(self) -> str:
        if not (fake := self._contract.fake) or fake.returned is Returned.NOTHING:
            return "None"
        if fake.returned is Returned.TUPLE:
            return f"tuple[{', '.join(['torch.Tensor'] * len(fake.result))}]"
        return "list[torch.Tensor]" if fake.returned is Returned.LIST else "torch.Tensor"

    def _remarked(self, function: cst.FunctionDef) -> cst.FunctionDef:
        remark = [cst.EmptyLine(comment=cst.Comment(_NO_WRITE))] if self._contract.saw_no_write else []
        return function.with_changes(leading_lines=[*function.leading_lines, *remark])

    def _fake(self, variable: str) -> Iterator[cst.FunctionDef]:
        if fake := self._contract.fake:
            parameters = signatures.unannotated(self._source, self._function)
            yield fake_function(self._source, f"{variable}.register_fake", parameters, fake)

    def _around(self, body: str, op: str) -> str:
        source, function = self._source, self._function
        needs = []
        for one in parameters_of(function):
            name, kind = one.name.value, signatures.kind_of(source, one)
            need = f"any(part.requires_grad for part in {name})" if kind.is_list else f"{name}.requires_grad"
            needs += [f"({name} is not None and {need})" if kind.is_optional else need] * kind.is_tensor
        keywords = function.params.kwonly_params
        return _AROUND_THE_OP.format(
            header=bracketed(f"def {self._name}", signatures.unannotated(source, function), ":", source),
            needs_gradients=needs[0] if len(needs) == 1 else f"({' or '.join(needs)})",
            arguments=", ".join(
                f"{one.name.value}={one.name.value}" if one in keywords else one.name.value
                for one in parameters_of(function)
            ),
            body=body,
            op=op,
        )


def _with_own_outputs(function: cst.FunctionDef, contract: Contract) -> cst.FunctionDef:
    """An op may return only memory that nothing else has."""
    if contract.returned_input:
        *others, last = returns_in(function.body)
        if others or only_statement(line := function.body.body[-1]) is not last or last.value is None:
            raise Declined("it returns the tensor that it writes from more than one place")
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
        shared = [value.elements[at].value for at in places]
        return replaced(statement, {one: called(one, "clone") for one in shared})
    return statement.with_changes(value=filled(f"{returned.value}(part.clone() for part in _)", value))
