"""Finds the pieces of code around a kernel launch that could become an op."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import libcst as cst

from ...model.fixing import Evaluated, Sort
from ..codegen.extraction import Extraction, Parameter
from ..codegen.growth import Constraints, grown, what_is
from ..codegen.patch import filled
from ..codegen.region import Region, is_stream_or_address
from ..codegen.source import Source, dotted, each_in, parameters_of
from ..codegen.spelling import called
from ..context import FixContext, Place
from ..draft import Draft
from ..reasons import Declined, Reason
from . import regions, schemas

_HANDLES = '''
_OBJECTS = weakref.WeakValueDictionary()


@torch.compiler.assume_constant_result
def _remember(value):
    _OBJECTS[str(id(value))] = value


def _handle(value):
    """An op cannot take an object, so it gets a key under which to find it."""
    _remember(value)
    return str(id(value))
'''
_DTYPES = {Sort.INT: "torch.int64", Sort.FLOAT: "torch.float64", Sort.BOOL: "torch.bool"}


@dataclass(frozen=True)
class Launch:
    """Describes an annotated function at the top level of a draft. One place calls it, with positional arguments."""

    draft: Draft
    path: str
    name: str
    description: str
    hidden: int = 0
    """This counts the user's torch operations that move into the function."""
    objects: tuple[str, ...] = ()
    """No op schema has a type for these parameters."""
    is_told_strides: bool = False
    detached: tuple[str, ...] = ()
    changing_floats: tuple[str, ...] = ()
    untyped: tuple[str, ...] = ()
    """These parameters were always `None`, and may be a tensor or anything else."""
    number_dtype: str | None = None
    """If the function returns a number, it does so in a tensor of this dtype."""
    returns_tensors: bool = False

    @property
    def source(self) -> Source:
        return self.draft.source(self.path)

    @property
    def function(self) -> cst.FunctionDef:
        return self.source.top_level_function(self.name)

    @property
    def call(self) -> cst.Call:
        return next(call for call in each_in(self.source.module, cst.Call) if dotted(call.func) == self.name)


def launches_at(place: Place, context: FixContext, *, is_target: bool) -> Iterator[Launch]:
    """Yield the smallest regions around the place that take what an op can, and return tensors, a number or arrays."""
    parameters = parameters_of(place.function) if place.function and not is_target else []
    if any(is_stream_or_address(param.name.value) and context.facts.sorts(param) == {Sort.INT} for param in parameters):
        return  # the caller looks the stream up, and that belongs in the op
    kernels = regions.places_beside(place, context, ("native-call", "ctypes")) or [place]
    calls = [break_node for kernel in kernels for break_node in context.break_nodes(kernel)]
    for can_leave in (schemas.can_leave, schemas.is_number, schemas.is_numpy):
        constraints = Constraints(schemas.can_enter, can_leave, regions.related_statements(place, context))
        for seed, anchor in regions.seeds(place, context, constraints):
            with context.attempt():
                region = grown(seed, anchor, constraints)
                if can_leave is schemas.can_leave or (region.result and can_leave(region.result)):
                    yield _extracted(region, regions.name_for(region, calls, "_op"), context)


def _extracted(region: Region, name: str, context: FixContext) -> Launch:
    extraction = Extraction(region)
    parameters = extraction.parameters
    _require_fit(region, parameters)
    objects = tuple(param.name for param in parameters if not schemas.type_of(param.seen))
    handled = objects if context.plain else ()
    dtype = _DTYPES[region.result.sorts[0]] if region.result and schemas.is_number(region.result) else None
    patch = extraction.patch(
        name,
        lambda param: (
            f"{param.name}_handle: str"
            if param.name in handled
            else f"{param.name}: {schemas.annotation(param, region)}"
        ),
        lambda param: filled("_handle(_)", param.argument) if param.name in handled else _detached(param),
        opening="".join(f"{key} = _OBJECTS[{key}_handle]\n" for key in handled),
        packed=_packing(region.result, dtype),
    )
    patch.need("torch", *(["weakref"] if handled else ["compilecheck"] if objects else []))
    if handled:
        patch.share(region.parts[0], _HANDLES)
    origin = f"`{region.function.name.value}`" if region.function else "a lambda"
    return Launch(
        context.draft.patched(patch),
        region.source.path,
        name,
        f"Moved the launch in {origin} into `{name}`, and made that",
        len(region.operations),
        tuple(f"{key}_handle" for key in handled) or objects,
        _is_told_strides(region, parameters),
        detached=tuple(param.name for param in parameters if param.seen and param.seen.needs_gradient),
        changing_floats=tuple(param.name for param in parameters if _is_changing_float(param, region)),
        untyped=tuple(param.name for param in parameters if schemas.has_unknown_type(param, region)),
        number_dtype=dtype,
        returns_tensors=not dtype and bool(region.expression or region.outputs or region.returns),
    )


def _packing(result: Evaluated | None, number_dtype: str | None) -> tuple[str, str]:
    """Return the code that turns the result into tensors inside the op, and the code that turns it back."""
    if number_dtype:
        return f'torch.tensor(_, dtype={number_dtype}, device="cpu")', "_.item()"
    if not result or not result.is_numpy:
        return "_", "_"
    # The arrays are copied, since the library may keep them and compiled code may reuse an op's result.
    if Sort.SEQUENCE not in result.sorts:
        return "torch.from_numpy(_.copy())", "_.numpy()"
    inside = "tuple(torch.from_numpy(array.copy()) for array in _)"
    return (
        inside,
        "tuple(part.numpy() for part in _)" if result.class_name == "tuple" else "[part.numpy() for part in _]",
    )


def _is_changing_float(parameter: Parameter, region: Region) -> bool:
    seen = parameter.seen
    if not seen or schemas.annotation(parameter, region) != Sort.FLOAT.value:
        return False
    return seen.follows_floats or not (seen.is_steady or seen.is_first_pass_only) or region.is_data(parameter.argument)


def _require_fit(region: Region, parameters: Sequence[Parameter]) -> None:
    for result in filter(None, (region.facts.of(node.value) for node in region.returns)):
        if not schemas.can_leave(result):
            raise Declined(Reason.RESULT_TYPE, kind=what_is(result))
    for param in parameters:
        if not param.seen or not schemas.can_enter(param.seen):
            raise Declined(Reason.ARGUMENT_TYPE, name=region.source.code(param.argument), kind=what_is(param.seen))
        if param.original and param.original.star and param.seen.has_tensors:
            raise Declined(Reason.VARIADIC, name=param.name)
    if not any(parameter.seen and parameter.seen.has_tensors for parameter in parameters):
        raise Declined(Reason.NO_TENSOR)


def _is_told_strides(region: Region, parameters: Sequence[Parameter]) -> bool:
    assignments = (node for node in each_in(region.function or cst.Pass(), cst.Assign) if node not in region.nodes)
    definers = (node for node in assignments if region.inputs.keys() & region.assigns(node))
    codes = map(region.source.code, (*definers, *(parameter.argument for parameter in parameters)))
    return any(".stride(" in code or ".is_contiguous(" in code for code in codes)


def _detached(parameter: Parameter) -> cst.BaseExpression:
    """Detach the argument if it needs a gradient: the kernel passed none, and the op has no backward to compile."""
    seen, argument = parameter.seen, parameter.argument
    if not seen or not seen.needs_gradient:
        return argument
    if seen.sorts == (Sort.TENSOR,):
        return called(argument, "detach")
    return filled("[part.detach() for part in _]" if seen.item_sorts else "None if _ is None else _.detach()", argument)
