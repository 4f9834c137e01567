"""The pieces of code around a launch that could be an op."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import libcst as cst

from ...model.fixing import Sort
from ..codegen.extraction import Extraction, Parameter
from ..codegen.growth import Border, grown, what_is
from ..codegen.patch import filled
from ..codegen.region import Region, is_momentary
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
    """An annotated function at the top level of a draft. One place calls it, with positional arguments."""

    draft: Draft
    path: str
    name: str
    description: str
    hidden: int = 0
    """How many of the user's torch operations it takes along."""
    objects: tuple[str, ...] = ()
    """The parameters that no schema has a type for."""
    is_told_strides: bool = False
    detached: tuple[str, ...] = ()
    changing_floats: tuple[str, ...] = ()
    untyped: tuple[str, ...] = ()
    """The parameters that were always `None`, and may be a tensor or anything else."""
    number_dtype: str | None = None
    """The dtype of the tensor in which it returns a number, if it does."""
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
    """Yield the smallest regions around the place that take what an op can, and return tensors or a number."""
    parameters = parameters_of(place.function) if place.function and not is_target else []
    if any(is_momentary(one.name.value) and context.facts.sorts(one) == {Sort.INT} for one in parameters):
        return  # the caller looks the stream up, and that belongs in the op
    kernels = regions.places_beside(place, context, ("native-call", "ctypes")) or [place]
    calls = [culprit for one in kernels for culprit in context.culprits(one)]
    for can_leave in (schemas.can_leave, schemas.is_number):
        border = Border(schemas.can_enter, can_leave, regions.companions(place, context))
        for seed, anchor in regions.seeds(place, context, border):
            with context.attempt():
                region = grown(seed, anchor, border)
                if can_leave is schemas.can_leave or (region.result and schemas.is_number(region.result)):
                    yield _extracted(region, regions.name_for(region, calls, "_op"), context)


def _extracted(region: Region, name: str, context: FixContext) -> Launch:
    extraction = Extraction(region)
    parameters = extraction.parameters
    _require_fit(region, parameters)
    objects = tuple(one.name for one in parameters if not schemas.type_of(one.seen))
    handled = objects if context.plain else ()
    dtype = _DTYPES[region.result.sorts[0]] if region.result and schemas.is_number(region.result) else None
    patch = extraction.patch(
        name,
        lambda one: (
            f"{one.name}_handle: str" if one.name in handled else f"{one.name}: {schemas.annotation(one, region)}"
        ),
        lambda one: filled("_handle(_)", one.argument) if one.name in handled else _detached(one),
        opening="".join(f"{one} = _OBJECTS[{one}_handle]\n" for one in handled),
        packed=(f'torch.tensor(_, dtype={dtype}, device="cpu")', "_.item()") if dtype else ("_", "_"),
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
        tuple(f"{one}_handle" for one in handled) or objects,
        _is_told_strides(region, parameters),
        detached=tuple(one.name for one in parameters if one.seen and one.seen.needs_gradient),
        changing_floats=tuple(one.name for one in parameters if _is_changing_float(one, region)),
        untyped=tuple(one.name for one in parameters if schemas.has_unknown_type(one, region)),
        number_dtype=dtype,
        returns_tensors=not dtype and bool(region.expression or region.outputs or region.returns),
    )


def _is_changing_float(parameter: Parameter, region: Region) -> bool:
    seen = parameter.seen
    if not seen or schemas.annotation(parameter, region) != Sort.FLOAT.value:
        return False
    return seen.follows_floats or not (seen.is_steady or seen.is_first_pass_only) or region.is_data(parameter.argument)


def _require_fit(region: Region, parameters: Sequence[Parameter]) -> None:
    for result in filter(None, (region.facts.of(one.value) for one in region.returns)):
        if not schemas.can_leave(result):
            raise Declined(Reason.RESULT_TYPE, kind=what_is(result))
    for one in parameters:
        if not one.seen or not schemas.can_enter(one.seen):
            raise Declined(Reason.ARGUMENT_TYPE, name=region.source.code(one.argument), kind=what_is(one.seen))
        if one.original and one.original.star and one.seen.has_tensors:
            raise Declined(Reason.VARIADIC, name=one.name)
    if not any(one.seen and one.seen.has_tensors for one in parameters):
        raise Declined(Reason.NO_TENSOR)


def _is_told_strides(region: Region, parameters: Sequence[Parameter]) -> bool:
    assignments = (one for one in each_in(region.function or cst.Pass(), cst.Assign) if one not in region.nodes)
    definers = (one for one in assignments if region.inputs.keys() & region.assigns(one))
    codes = map(region.source.code, (*definers, *(one.argument for one in parameters)))
    return any(".stride(" in code or ".is_contiguous(" in code for code in codes)


def _detached(parameter: Parameter) -> cst.BaseExpression:
    """The kernel never passed a gradient on, and an op without a backward cannot be compiled with one."""
    seen, argument = parameter.seen, parameter.argument
    if not seen or not seen.needs_gradient:
        return argument
    if seen.sorts == (Sort.TENSOR,):
        return called(argument, "detach")
    return filled("[part.detach() for part in _]" if seen.item_sorts else "None if _ is None else _.detach()", argument)
