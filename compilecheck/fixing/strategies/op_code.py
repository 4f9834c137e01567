"""Writes the op for a launch, and edits the one place that calls it."""

import re
from collections.abc import Iterator, Mapping

import libcst as cst

from ...model.kernels import Returned
from ..codegen import spelling
from ..codegen.fakes import callable_fake, fake_function
from ..codegen.patch import Patch, after_docstring, decorated, filled, replaced, statements
from ..codegen.region import returns_in
from ..codegen.source import only_statement, parameters_of
from ..codegen.spelling import atom, bracketed, check, string, strings, unused_name
from ..infer.fakes import Fake
from ..infer.op_spec import OpSpec
from ..reasons import Declined, Reason
from .launches import Launch
from .layouts import with_layouts
from .schemas import NUMBER

_NO_WRITE = "# No write was seen, so every tensor is declared as written."
_FLOAT_AS_TENSOR = 'torch.ones((), dtype=torch.float64, device="cpu") * _'
"""An op's float is a constant of the graph. Dynamo keeps it symbolic only in arithmetic with a tensor."""
_UNVERSIONED = '''
def _unversioned(tensor):
    """Return the tensor with a version of its own, so that a backward that has saved it does not raise."""
    # Export loses a write to `.data`. Before torch 2.13, Dynamo says that every trace is an export.
    is_export = torch.compiler.is_exporting() and (
        torch.__version__ >= "2.13" or not torch.compiler.is_dynamo_compiling()
    )
    return tensor if tensor is None or is_export else tensor.data
'''
_CHECKED = '''
def _checked(op, results, fakes, arguments, shared=()):
    """Return an op's results as its fake describes them, since compiled code relies on that, or raise."""
    found, expected = ([(list(t.shape), t.dtype, t.device) for t in group] for group in (results, fakes))
    if found != expected:
        raise RuntimeError(f"{op} returned {found}, but its fake returned {expected}")
    taken = {t.untyped_storage().data_ptr() for t in (*arguments, *shared) if t is not None}
    for result, fake in zip(results, fakes):
        address = result.untyped_storage().data_ptr()
        fits = address not in taken and result.stride() == fake.stride() and not result.storage_offset()
        taken.add(address)
        yield result if fits else fake.copy_(result)
'''


class OpWriter:
    """Writes an op. The launching function becomes the op, unless some of its calls have to bypass it."""

    def __init__(self, launch: Launch, op: str, spec: OpSpec, dtypes: Mapping[str, str], *, plain: bool) -> None:
        self._launch, self._source, self._function, self._name = launch, launch.source, launch.function, launch.name
        self._op, self._spec, self._dtypes, self._plain = op, spec, dtypes, plain
        parameters = parameters_of(self._function)
        self._kinds = {param.name.value: spelling.kind_of(self._source, param) for param in parameters}
        writes_a_copy = set(spec.contiguous) & set(spec.written)
        self._is_jit = not plain and bool(launch.objects or writes_a_copy or spec.returned_input)
        in_fake = re.findall(r"\w+", " ".join([*spec.fake.result, *spec.fake.assumptions])) if spec.fake else []
        self._in_fake = set(in_fake)
        self._floats_as_tensors = [name for name in launch.changing_floats if name not in self._in_fake]

    def patch(self) -> Patch:
        patch = Patch(self._source)
        patch.need("torch", *([] if self._plain else ["compilecheck"]))
        if self._spec.unconfirmed:
            patch.share(self._function, _UNVERSIONED)
        if reasons := list(self._reasons_to_skip_the_op()):
            self._define_op_with_bypass(patch, reasons)
        else:
            patch.replace(self._function, self._as_op(self._function))
            patch.define_after(self._function, self._registered_fake(self._name))
            arguments = zip(self._kinds, self._launch.call.args, strict=True)
            for name, argument in arguments:
                patch.replace(argument.value, self._passed(name, argument.value))
        return patch

    def _reasons_to_skip_the_op(self) -> Iterator[tuple[str, str]]:
        """Yield each condition under which a call goes to the function itself, with a comment that says why."""
        if self._spec.fake_is_inferred:
            yield "not torch.compiler.is_compiling()", "Only compiled code needs the op, and its fake."
        for name in self._launch.untyped:
            yield f"not ({name} is None or torch.is_tensor({name}))", f"The op takes only a tensor for `{name}`."
        if self._spec.is_differentiable:
            needs = [self._needs_gradients(name) for name, kind in self._kinds.items() if kind.is_tensor]
            condition = needs[0] if len(needs) == 1 else f"({' or '.join(needs)})"
            yield f"torch.is_grad_enabled() and {condition}", "The op has no backward."

    def _needs_gradients(self, name: str) -> str:
        kind = self._kinds[name]
        need = f"any(part.requires_grad for part in {name})" if kind.is_list else f"{name}.requires_grad"
        return f"({name} is not None and {need})" if kind.is_optional else need

    def _define_op_with_bypass(self, patch: Patch, reasons: list[tuple[str, str]]) -> None:
        source, names, fake = self._source, list(self._kinds), self._spec.fake
        stem = self._name.lstrip("_")
        body, op, fake_name = (unused_name(f"_{stem}_{end}", source.names) for end in ("body", "op", "fake"))
        bare = statements(bracketed(f"def {body}", names, ":\n    pass", source))[0]
        patch.replace(
            self._function, bare.with_changes(body=self._function.body, leading_lines=self._function.leading_lines)
        )

        call = bracketed(body, names, "", source, depth=1)
        if fake and self._spec.fake_is_inferred:
            patch.share(self._function, _CHECKED)
            lines = self._checking(call, fake_name, fake)
            before = [callable_fake(source, fake_name, names, fake)]
            after = statements(f"{op}.register_fake({fake_name})")
        else:
            lines = f"return {call}" if fake or self._spec.returned_input else call
            before, after = [], list(self._registered_fake(op))
        definition = self._function.with_changes(name=cst.Name(op), body=cst.IndentedBlock(statements(lines)))

        passed = [source.code(self._passed(name, cst.Name(name))) for name in names]
        choice = [f"# {why}\nif {condition}:\n    return {body}({', '.join(names)})" for condition, why in reasons]
        choice.append(bracketed(f"return {op}", passed, "", source, depth=1))
        chooser = bare.with_changes(name=cst.Name(self._name), body=cst.IndentedBlock(statements("\n".join(choice))))
        patch.define_after(self._function, [*before, self._as_op(definition), *after, chooser])

    def _checking(self, call: str, fake_name: str, fake: Fake) -> str:
        """Return the body of an op that makes the call, and checks the results against the fake."""
        source, is_one = self._source, fake.returned is Returned.TENSOR
        results, fakes = (unused_name(name, self._kinds) for name in ("results", "fakes"))
        sizes = [f"{results}[{size.output}].shape[{size.dim}]" for size in fake.unbacked]
        faked = f"{fake_name}({', '.join([*self._kinds, *sizes])})"
        tensors = [f"*({name} or ())" if kind.is_list else name for name, kind in self._kinds.items() if kind.is_tensor]
        arguments = [string(self._op, source), results, fakes, f"[{', '.join(tensors)}]"]
        if shared := self._spec.shared:
            arguments.append(f"shared=[{', '.join(f'{results}[{at}]' for at in shared)}]")
        collect = "next" if is_one else fake.returned.value
        return "\n".join(
            [
                f"{results} = [{call}]" if is_one else f"{results} = {call}",
                f"{fakes} = [{faked}]" if is_one else f"{fakes} = {faked}",
                bracketed(f"return {collect}(_checked", arguments, ")", source, depth=1),
            ]
        )

    def _passed(self, name: str, argument: cst.BaseExpression) -> cst.BaseExpression:
        """Return what the op gets in place of the argument."""
        if name in self._floats_as_tensors:
            return filled(_FLOAT_AS_TENSOR, atom(argument))
        if name not in self._spec.unconfirmed:
            return argument
        if not (kind := self._kinds[name]).is_list:
            return cst.Call(cst.Name("_unversioned"), [cst.Arg(argument)])
        template = "[_unversioned(part) for part in _]"
        return filled(f"None if _ is None else {template}" if kind.is_optional else template, atom(argument))

    def _as_op(self, function: cst.FunctionDef) -> cst.FunctionDef:
        source, spec = self._source, self._spec
        function = replaced(function, {param: self._annotated(param) for param in parameters_of(function)})
        if spec.returned_input:
            function = _without_result(function)
        function = with_layouts(source, function, () if self._is_jit else spec.contiguous, spec.written)
        opening = [
            *self._dtype_checks(),
            *(check(guard, f"the kernel needs {guard}", source) for guard in spec.guards),
            *(f"{name} = {name}.item()" for name in self._floats_as_tensors),
        ]
        function = spelling.returning(
            source, after_docstring(function, statements("\n".join(opening))), self._result_type()
        )
        remark = [cst.EmptyLine(comment=cst.Comment(_NO_WRITE))] if spec.saw_no_write else []
        return decorated(function, self._decorator()).with_changes(leading_lines=[*function.leading_lines, *remark])

    def _annotated(self, parameter: cst.Param) -> cst.Param:
        assert parameter.annotation
        name, annotation = parameter.name.value, self._source.code(parameter.annotation.annotation)
        if name in self._floats_as_tensors:
            annotation = "torch.Tensor"
        elif name in self._spec.fractional and name not in self._in_fake:
            annotation = re.sub(r"^int\b", NUMBER, annotation)
        return parameter.with_changes(annotation=cst.Annotation(cst.parse_expression(annotation)))

    def _dtype_checks(self) -> Iterator[str]:
        for name, dtype in self._dtypes.items():
            condition = f"{name} is not None and " * self._kinds[name].is_optional + f"{name}.dtype != {dtype}"
            message = string(f"{self._op} reads {name} as {dtype}, but got {{{name}.dtype}}", self._source)
            yield f"if {condition}:\n    raise TypeError(f{message})"

    def _decorator(self) -> str:
        source, spec = self._source, self._spec
        written = [name for name in spec.written if name != spec.returned_input]
        options = [f"mutates_args={strings(written, source)}"] if written or not self._is_jit else []
        if spec.returned_input:
            options.append(f"returns={string(spec.returned_input, source)}")
        if self._is_jit and spec.contiguous:
            options.append(f"contiguous={strings(spec.contiguous, source)}")
        home, maker = "torch.library" if self._plain else "compilecheck", "jit_op" if self._is_jit else "custom_op"
        return bracketed(f"{home}.{maker}", [string(self._op, source), *options], "", source)

    def _result_type(self) -> str:
        if not (fake := self._spec.fake):
            return "None"
        if fake.returned is Returned.TUPLE:
            return f"tuple[{', '.join(['torch.Tensor'] * len(fake.result))}]"
        return "list[torch.Tensor]" if fake.returned is Returned.LIST else "torch.Tensor"

    def _registered_fake(self, variable: str) -> Iterator[cst.FunctionDef]:
        if fake := self._spec.fake:
            yield fake_function(self._source, f"{variable}.register_fake", list(self._kinds), fake)


def _without_result(function: cst.FunctionDef) -> cst.FunctionDef:
    """Remove the function's `return`, since `jit_op` itself returns the tensor that the kernel writes."""
    *others, last = returns_in(function.body)
    if others or only_statement(line := function.body.body[-1]) is not last or last.value is None:
        raise Declined(Reason.SEVERAL_RETURNS)
    return replaced(function, {line: []} if isinstance(last.value, cst.Name) else {last: cst.Expr(last.value)})
